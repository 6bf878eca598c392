"""Stage a model's checkpoint twice into the same pinned buffers, and write it in the background.

Training waits only for the copy into the buffers.

    python examples/checkpoint_staging.py OUTPUT_FOLDER [--model NAME_OR_FOLDER]

Needs `transformers`.
"""

import time
from pathlib import Path

import click
import torch
import torch.distributed.checkpoint as dcp

import pinlane
from pinlane.integrations.dcp import Stager


@click.command(help=__doc__.splitlines()[0])
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", "name", default="distilbert/distilgpt2", show_default=True)
def main(folder: Path, name: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = AutoModelForCausalLM.from_pretrained(name).to(device)
    text = "Pinned memory cannot be swapped out, so a device can read it directly."
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    stager = Stager()
    saving = None
    for step in (1, 2):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if saving is not None:
            saving.result()  # or the next save would need buffers of its own
        state = model.state_dict()
        path = folder / f"step-{step}"
        calls = pinlane.memory_stats().driver_allocations
        began = time.perf_counter()
        try:
            saving = dcp.async_save(state, checkpoint_id=path, async_stager=stager, no_dist=True)
        except pinlane.PinlaneError as error:
            raise click.ClickException(str(error)) from error
        seconds = time.perf_counter() - began
        stats = pinlane.memory_stats()
        click.echo(
            f"step {step}: {sum(t.nbytes for t in state.values()) >> 20} MiB of weights staged "
            f"into {stats.requested_bytes >> 20} MiB in {seconds:.2f} s, "
            f"{stats.driver_allocations - calls} new pins"
        )
    saving.result()


if __name__ == "__main__":
    main()
