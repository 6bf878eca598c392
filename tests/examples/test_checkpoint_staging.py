import re
import subprocess
import sys

import pytest
import torch

import pinlane
from examples.checkpoint_staging import Stager
from tests.support import ROOT, assert_same


def test_each_file_has_its_own_weights_and_the_buffers_stay(host, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(99, 8), torch.nn.Linear(8, 99))
    model[1].weight = model[0].weight
    stager, expected, addresses = Stager(), [], []
    for step in range(2):
        staged = stager.save(model.state_dict(), tmp_path / f"{step}.pt")
        assert pinlane.is_pinned(staged)
        addresses.append([tensor.data_ptr() for tensor in staged.values()])
        expected.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        model[0].weight.data += 1
    stager.finish()
    assert addresses[0] == addresses[1]
    assert pinlane.memory_stats().requested_bytes == sum(p.nbytes for p in model.parameters())
    assert_same([torch.load(tmp_path / f"{step}.pt") for step in range(2)], expected)


@pytest.mark.full
def test_a_real_model(tmp_path):
    command = [sys.executable, ROOT / "examples" / "checkpoint_staging.py", tmp_path]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    pattern = r"(\d+) MiB of weights staged into (\d+) MiB .*, (\d+) new pins"
    assert re.findall(pattern, output) == [("459", "312", "76"), ("459", "312", "0")]
    first, second = (torch.load(tmp_path / f"step-{step}.pt", mmap=True) for step in (1, 2))
    assert second["lm_head.weight"].is_set_to(second["transformer.wte.weight"])
    assert not torch.equal(first["lm_head.weight"], second["lm_head.weight"])
    assert (tmp_path / "step-2.pt").stat().st_size < 313 << 20
