"""Seeded loaders under Accelerate, on ranks whose own generators are seeded differently."""

import accelerate
import torch

import pinlane
from pinlane.integrations.accelerate import prepare, skip_first_batches
from tests.integrations.programs.common import SAMPLES, Noisy, report


class ShuffledStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((index, 0) for index in torch.randperm(SAMPLES).tolist())


def epoch(loader):
    return [batch[0].tolist() for batch in loader]


def seeded():
    torch.manual_seed(0)
    return prepare(accelerator, pinlane.DataLoader(Noisy(), 3, True, seed=5, concurrency=2))


if __name__ == "__main__":
    config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    torch.manual_seed(accelerator.process_index)
    drawn = prepare(accelerator, pinlane.DataLoader(Noisy(), 3, True, num_workers="auto"))
    stream = prepare(accelerator, pinlane.DataLoader(ShuffledStream(), 3, num_workers=1, seed=1))
    epochs = {"drawn": [epoch(drawn), epoch(drawn)], "stream": [epoch(stream), epoch(stream)]}
    stream = prepare(accelerator, pinlane.DataLoader(ShuffledStream(), 3, num_workers="auto"))
    epochs["drawn stream"] = [epoch(stream), epoch(stream)]

    loader = seeded()
    result = {"epochs": epochs, "whole": [epoch(loader) for _ in range(3)]}
    loader = seeded()
    epoch(loader)
    result["rest of 1"] = epoch(skip_first_batches(loader, 1))
    loader = seeded()
    loader.set_epoch(2)
    result["rest of 2"], result["set to 2"] = epoch(skip_first_batches(loader, 1)), epoch(loader)
    result["options"] = [loader.seed, loader.concurrency, type(drawn.num_workers).__name__]
    report(result)
    accelerator.state.destroy_process_group()
