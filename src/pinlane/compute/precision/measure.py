"""Measure the precision in force: a setting only allows a short cut, and hardware may lack it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from pinlane.errors import AcceleratorUnavailableError

# Rounding both factors to p fraction bits leaves a relative error near 0.3 * 2**-p in a long
# dot product: 3e-4 for tf32, 2e-3 for bf16. Hardware that truncates gives 8e-4 for tf32, and
# float32's own rounding stays near 1e-6 even in FFT and Winograd convolutions.
IEEE_MAX_ERROR = 3e-5
TF32_MAX_ERROR = 1.3e-3

# Libraries keep small or unaligned problems away from their matrix units.
WIDTH = 128


@dataclass(frozen=True)
class Measurement:
    """How exactly one float32 operator computed."""

    precision: Literal["ieee", "tf32", "bf16"]
    error: float
    """Norm of the difference from a float64 result, relative to that result's norm."""


@dataclass(frozen=True)
class Probe:
    """What `probe` measured on one device."""

    device: str
    matmul: Measurement
    conv: Measurement
    rnn: Measurement


def probe(device: torch.device | str | int | None = None) -> Probe:
    """Run a matmul, a convolution and an LSTM in float32, and compare each with float64.

    No random state is used or changed.

    Args:
        device: Where to run them. The default is torch's accelerator, or the CPU.

    Returns:
        A Probe, with one Measurement for each operator.

    Raises:
        AcceleratorUnavailableError: torch has no such device here.

    Example:
        >>> precision.probe("cpu").matmul.precision
        'ieee'
    """
    target = _usable(device)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    cases: tuple[tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]], ...] = (
        (torch.matmul, (noise(WIDTH, WIDTH), noise(WIDTH, WIDTH))),
        (torch.conv2d, (noise(4, WIDTH, 10, 10), noise(WIDTH, WIDTH, 3, 3))),
        # Small weights keep the gates linear, so that the products' error reaches the output.
        (_lstm, (noise(2, 32, WIDTH), noise(2, 4 * WIDTH, WIDTH) / 64)),
    )
    measurements = []
    with torch.no_grad(), torch.autocast(target.type, enabled=False):
        for operator, operands in cases:
            exact = operator(*(operand.double() for operand in operands))
            result = operator(*(operand.to(target) for operand in operands)).cpu().double()
            measurements.append(_classify(float((result - exact).norm() / exact.norm())))
    return Probe(str(target), *measurements)


def _usable(device: torch.device | str | int | None) -> torch.device:
    """The device to probe, or an error if torch does not have it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return accelerator or torch.device("cpu")
    if accelerator is not None or not isinstance(device, int):
        target = torch.device(device)
        if target.type == "cpu" or (accelerator and target.type == accelerator.type):
            return target
    raise AcceleratorUnavailableError(
        f"cannot probe device {device!r}: a probe runs on the device, and torch has only "
        f"{f'cpu and {accelerator.type}' if accelerator else 'cpu'} here"
    )


def _lstm(steps: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    # Built on "meta" so that its initialisation draws no random numbers.
    layer = torch.nn.LSTM(WIDTH, WIDTH, bias=False, device="meta", dtype=steps.dtype)
    layer.to_empty(device=steps.device)
    for parameter, values in zip(layer.parameters(), weights, strict=True):
        parameter.copy_(values)
    output: torch.Tensor = layer(steps)[0]
    return output


def _classify(error: float) -> Measurement:
    if error < IEEE_MAX_ERROR:
        return Measurement("ieee", error)
    return Measurement("tf32" if error < TF32_MAX_ERROR else "bf16", error)
