from pathlib import Path

import torch

from pinlane.compute import tunable
from pinlane.compute.tunable import files
from pinlane.compute.tunable.cpu import CpuTuner

SAMPLES = Path(__file__).parent / "samples"
SMALL = "GemmTunableOp_float_NN,nn_5_3_4_ld_5_4_5"  # a 3x4 times a 4x5 matrix


def write(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def recorded(folder, run):
    """The lines that recording `run` writes to a new file."""
    path = folder / "recorded.csv"
    path.unlink(missing_ok=True)
    with tunable.record(path, device="cpu"):
        run()
    return path.read_text().splitlines()


def results_file(folder, *lines, name="results.csv"):
    """Results that this machine accepts."""
    return write(folder / name, *files.validator_lines(CpuTuner().validators()), *lines)


def forced(folder, run, kernel="Gemm_OneDNN"):
    """Results that send all of `run`'s GEMMs to `kernel`, so that no test hangs on a timing."""
    return results_file(folder, *(f"{line},{kernel},0.1" for line in recorded(folder, run)))


def tune(untuned, results, **options):
    return tunable.tune_gemm_in_file(untuned, results, device="cpu", duration_ms=0.1, **options)


def training_step():
    """A function that returns a transformer layer's output and gradients."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    batch, weights = torch.randn(2, 3, 5, 16)

    def step():
        output = layer(batch)
        return output.detach(), *torch.autograd.grad((output * weights).sum(), layer.parameters())

    return step
