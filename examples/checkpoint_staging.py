"""Stage a model's checkpoint twice into the same pinned buffers, and write it in the background.

Training waits only for the copy into the buffers. They are shared memory, pinned in place, so a
writer process could be given them just as well as this example's thread.

    python examples/checkpoint_staging.py OUTPUT_FOLDER [--model NAME_OR_FOLDER]

Needs `transformers`.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import click
import torch

import pinlane

State = dict[str, torch.Tensor]


class Stager:
    """One buffer for each storage of a state dict, so that tied weights are stored once."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}  # by the first name that uses the storage
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, state: State, path: Path) -> State:
        """Returns once `state` may change again. The result is valid until the next `save`."""
        self.finish()  # the last checkpoint is still being read from the buffers
        staged: State = {}
        copied: dict[torch.UntypedStorage, torch.Tensor] = {}
        for name, tensor in state.items():
            storage = tensor.untyped_storage()
            if storage not in copied:
                source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                copied[storage] = self._buffer(name, len(source)).copy_(source, non_blocking=True)
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            view = torch.empty(0, dtype=tensor.dtype)
            staged[name] = view.set_(copied[storage].untyped_storage(), *layout)
        pinlane.synchronize()
        self._writing = self._writer.submit(torch.save, staged, path)
        return staged

    def finish(self) -> None:
        """Wait for the file, and raise what writing it raised."""
        if self._writing is not None:
            self._writing.result()

    def _buffer(self, name: str, nbytes: int) -> torch.Tensor:
        if name not in self._buffers or len(self._buffers[name]) != nbytes:
            shared = torch.empty(nbytes, dtype=torch.uint8).share_memory_()
            self._buffers[name] = pinlane.pin_in_place(shared)
        return self._buffers[name]


@click.command(help=__doc__.splitlines()[0])
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", "name", default="distilbert/distilgpt2", show_default=True)
def main(folder: Path, name: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = AutoModelForCausalLM.from_pretrained(name).to(device)
    text = "Pinned memory cannot be swapped out, so a device can read it directly."
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)
    optimizer, stager = torch.optim.SGD(model.parameters(), lr=1e-3), Stager()
    folder.mkdir(parents=True, exist_ok=True)
    for step in (1, 2):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stager.finish()
        calls, began = pinlane.memory_stats().driver_allocations, time.perf_counter()
        try:
            staged = stager.save(model.state_dict(), folder / f"step-{step}.pt")
        except pinlane.PinlaneError as error:
            raise click.ClickException(str(error)) from error
        seconds, stats = time.perf_counter() - began, pinlane.memory_stats()
        click.echo(
            f"step {step}: {sum(t.nbytes for t in staged.values()) >> 20} MiB of weights staged "
            f"into {stats.reserved_bytes >> 20} MiB in {seconds:.2f} s, "
            f"{stats.driver_allocations - calls} new pins"
        )
    stager.finish()


if __name__ == "__main__":
    main()
