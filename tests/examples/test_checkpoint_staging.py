import re
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support import ROOT


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_real_model(tmp_path):
    command = [sys.executable, ROOT / "examples" / "checkpoint_staging.py", tmp_path]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    pattern = r"(\d+) MiB of weights staged into (\d+) MiB .*, (\d+) new pins"
    figures = [(*sizes, pins != "0") for *sizes, pins in re.findall(pattern, output)]
    assert figures == [("459", "312", True), ("459", "312", False)]
    names = "lm_head.weight", "transformer.wte.weight"
    first, second = ({name: torch.empty(50257, 768) for name in names} for _ in range(2))
    for step, state in ((1, first), (2, second)):
        dcp.load(state, checkpoint_id=tmp_path / f"step-{step}")
    assert torch.equal(*second.values())
    assert not torch.equal(first["lm_head.weight"], second["lm_head.weight"])
