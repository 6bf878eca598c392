import numpy as np
import pytest
import torch

import pinlane
from pinlane.accelerator.devices import parse, resolve


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (None, (None, None)),
        (0, (None, 0)),
        (np.int64(3), (None, 3)),
        ("cuda", ("cuda", None)),
        ("cuda:12", ("cuda", 12)),
        (torch.device("cpu"), ("cpu", None)),
        (torch.device("xpu", 1), ("xpu", 1)),
    ],
)
def test_every_spelling_is_read(device, expected):
    assert parse(device) == expected


@pytest.mark.parametrize("device", ["", "cuda:", "cuda:-1", "cuda:0:1", "cuda :0", ":0", "1", -1])
def test_a_bad_value_is_refused(device):
    with pytest.raises(ValueError, match="such as 'cuda' or 'cuda:1'"):
        parse(device)


@pytest.mark.parametrize("device", [True, 1.0, b"cuda", ["cuda"]])
def test_a_bad_type_is_refused(device):
    with pytest.raises(TypeError, match="device must be"):
        parse(device)


def test_no_type_means_the_current_accelerator_and_cpu_always_the_host(sim):
    assert (resolve(1).hooks, resolve(1).index) == (sim, 1)
    assert resolve("sim").hooks is sim
    assert resolve(torch.device("cpu")).hooks.name == "host"


def test_torchs_name_for_the_current_accelerator_finds_it(sim, monkeypatch):
    monkeypatch.setattr(sim, "torch_device_type", "cuda")
    assert resolve("cuda:1").hooks is sim


def test_an_unknown_type_lists_the_known_ones(host):
    with pytest.raises(pinlane.AcceleratorUnavailableError, match=r"'gpu'\. Choose from: cuda"):
        resolve("gpu:0")
