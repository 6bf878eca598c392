"""Run a program of `programs/` on one rank or several, and read what each rank reports."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support import ROOT

LOCAL_AND_QUIET = {
    "PINLANE_ACCELERATOR": "host",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def launch(program, *arguments, ranks=1, env=None, timeout=280, torchrun=False, through=()):
    command = [*through, sys.executable]
    if torchrun or ranks > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += ["-m", f"tests.integrations.programs.{program}", *map(str, arguments)]
    env = LOCAL_AND_QUIET | (env or {})
    paths = [env.get("PYTHONPATH"), os.environ.get("PYTHONPATH"), str(ROOT)]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as output:
            process = psutil.Popen(
                command,
                env=os.environ | env,
                cwd=folder,
                stdout=output,
                stderr=output,
            )
        try:
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            _end(process)
        assert process.returncode == 0, log.read_text()[-8000:]
        return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("rank*.json"))]


def flat(batches):
    return [sample for batch in batches for sample in batch]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _end(process):
    if process.returncode is None:
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
