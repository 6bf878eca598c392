import pytest
import torch

from pinlane.compute import precision
from pinlane.errors import AcceleratorUnavailableError


class FakeMatrixUnit(torch.overrides.TorchFunctionMode):
    """Stands in for hardware that shortens the float32 factors of one operator."""

    def __init__(self, function, fraction_bits, rounds):
        super().__init__()
        self.function, self.dropped, self.rounds = function, 23 - fraction_bits, rounds

    def shorten(self, value):
        if isinstance(value, list):
            return [self.shorten(item) for item in value]
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
            return value
        bits = value.detach().view(torch.int32) + (self.rounds << self.dropped - 1)
        return (bits >> self.dropped << self.dropped).view(torch.float32)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*(map(self.shorten, args) if func is self.function else args), **kwargs or {})


def precisions(probe):
    return {name: getattr(probe, name).precision for name in ("matmul", "conv", "rnn")}


def test_ieee_measures_as_ieee_whatever_else_is_on():
    random_state = torch.get_rng_state()
    with precision.scope({"all": "ieee"}), torch.autocast("cpu"):
        probe = precision.probe("cpu")
    assert probe.device == "cpu"
    assert set(precisions(probe).values()) == {"ieee"}
    assert 0 < probe.matmul.error < 1e-6
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("value", ["tf32", "bf16"])
def test_it_reports_what_happens_and_not_what_was_asked_for(value):
    a = torch.randn(256, 256)
    exact = a @ a
    with precision.scope({"mkldnn": value}):
        changed = not torch.allclose(a @ a, exact, rtol=0, atol=1e-3)
        assert precision.probe("cpu").matmul.precision == (value if changed else "ieee")


@pytest.mark.parametrize("rounds", [True, False])
@pytest.mark.parametrize(("value", "fraction_bits"), [("tf32", 10), ("bf16", 7)])
@pytest.mark.parametrize(
    ("name", "function"), [("matmul", torch.matmul), ("conv", torch.conv2d), ("rnn", torch.lstm)]
)
def test_each_short_cut_is_told_apart(name, function, value, fraction_bits, rounds):
    with FakeMatrixUnit(function, fraction_bits, rounds):
        probe = precision.probe("cpu")
    assert precisions(probe) == {"matmul": "ieee", "conv": "ieee", "rnn": "ieee", name: value}


def test_the_default_device_is_one_that_exists():
    expected = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    assert precision.probe().device == str(expected)


def test_a_device_that_is_not_here_is_refused():
    with pytest.raises(AcceleratorUnavailableError, match="cannot probe device 'hpu'"):
        precision.probe("hpu")
