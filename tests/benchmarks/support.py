"""Run a benchmark as its user does, but as briefly as it can go."""

import json
import subprocess
import sys

from tests.support import ROOT


def run(module, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", "-r1", "-s0", "--json", "-"]
    return json.loads(subprocess.check_output([*command, *arguments], cwd=ROOT))
