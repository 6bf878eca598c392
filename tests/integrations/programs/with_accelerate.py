"""Accelerate's loops, with pinlane's helpers and with stock loaders to compare."""

import functools

import accelerate
import torch
from torch.utils.data import BatchSampler, SequentialSampler

import pinlane
from pinlane.integrations.accelerate import prepare, skip_first_batches
from tests.integrations.programs.common import SAMPLES, Noisy, Stream, report, watch_iterators
from tests.integrations.programs.text import fingerprint, table_and_collator, tiny_model

Ours = functools.partial(pinlane.DataLoader, pin_memory=True, max_worker_restarts=3)
delivered = watch_iterators()


def new_accelerator(**options):
    accelerate.utils.set_seed(0)
    config = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4, dataloader_config=config)


def train(kind, table, collator):
    accelerator, model = new_accelerator(), tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = kind(table, 2, shuffle=True, num_workers=2, collate_fn=collator)
    model, optimizer, loader = prepare(accelerator, model, optimizer, loader)
    epochs, synced, types = [], [], set()
    for _ in range(2):
        epochs.append([])
        delivered.clear()
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            epochs[-1].append(batch["labels"].tolist())
            synced.append(accelerator.sync_gradients)
            types.add(type(batch).__name__)
        assert delivered == (epochs[-1] if kind is Ours else [])
    weights = fingerprint(accelerator.unwrap_model(model))
    return {"epochs": epochs, "synced": synced, "types": sorted(types), "weights": weights}


SHAPES = {
    "shuffled": (lambda: Ours(Noisy(), 3, True, num_workers=2), {}),
    "no workers": (lambda: Ours(Noisy(), 3, True), {}),
    "seedable": (lambda: Ours(Noisy(), 3, True, num_workers=1), {"use_seedable_sampler": True}),
    "split": (lambda: Ours(Noisy(), 6, True, num_workers=1), {"split_batches": True}),
    "batch sampler": (
        lambda: Ours(Noisy(), batch_sampler=BatchSampler(SequentialSampler(Noisy()), 3, False)),
        {},
    ),
    "sharded stream": (lambda: Ours(Stream(), 3, num_workers=1), {"dispatch_batches": False}),
    "dispatched stream": (lambda: Ours(Stream(), 3, num_workers=1), {}),
    "dispatched table": (lambda: Ours(Noisy(), 3, True), {"dispatch_batches": True}),
}


def prepared(name, **more):
    make, options = SHAPES[name]
    accelerator = new_accelerator(**options, **more)
    return accelerator, prepare(accelerator, make())


def read(loader, dispatched=False):
    delivered.clear()
    batches = [batch[0].tolist() for batch in loader]
    assert loader.max_worker_restarts == 3
    if accelerate.PartialState().is_main_process or not dispatched:
        assert all(batch in delivered for batch in batches)
    return batches


def shape(name):
    dispatched = "dispatched" in name
    _, loader = prepared(name)
    whole, states = [], []
    for batch in loader:
        whole.append(batch[0].tolist())
        states.append(loader.state_dict())
    if dispatched:  # only the first rank reads
        accelerate.utils.broadcast_object_list(states)
    resumed = []
    for state in states[:-1]:
        _, loader = prepared(name)
        loader.load_state_dict(state)
        resumed.append(read(loader, dispatched))
    # From a dispatched table Accelerate skips batches that it reads, not steps that it gives.
    count = accelerate.PartialState().num_processes if name == "dispatched table" else 1
    skipped = read(skip_first_batches(prepared(name)[1], count), dispatched)
    return {"whole": whole, "resumed": resumed, "skipped": skipped}


def save_and_load_state():
    accelerator, loader = prepared("shuffled", use_stateful_dataloader=True)
    batches = iter(loader)
    first = next(batches)[0].tolist()
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    rest = [batch[0].tolist() for batch in batches]
    accelerator, loader = prepared("shuffled", use_stateful_dataloader=True)
    accelerator.load_state("state")
    return {"first": first, "rest": rest, "resumed": read(loader)}


if __name__ == "__main__":
    text = table_and_collator()
    plain = new_accelerator().prepare(Ours(range(SAMPLES)))
    report(
        {
            "without helper": type(plain.base_dataloader).__module__,
            "ours": train(Ours, *text),
            "stock": train(torch.utils.data.DataLoader, *text),
            "shapes": {name: shape(name) for name in SHAPES},
            "state": save_and_load_state(),
        }
    )
    accelerate.PartialState().destroy_process_group()
