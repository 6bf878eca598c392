"""Unchanged Accelerate, Fabric and Lightning code, with `install()` and without."""

import contextlib

import accelerate
import lightning
import torch
from torch.utils.data import DataLoader

import pinlane
from tests.integrations.programs.common import Noisy, Stream, report


def plain(batch):
    return [part.flatten().tolist() for part in batch]


def epochs(loader):
    return loader, [[plain(batch) for batch in loader] for _ in range(2)]


def shuffled(**options):
    return DataLoader(Noisy(), 3, shuffle=True, num_workers=1, **options)


def accelerated(loader):
    return epochs(accelerate.Accelerator(cpu=True).prepare(loader))


def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    return epochs(fabric.setup_dataloaders(shuffled(persistent_workers=True)))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), [[], []]

    def train_dataloader(self):
        return shuffled()

    def training_step(self, batch):
        self.seen[self.current_epoch].append(plain(batch))
        return self.layer(batch[1]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_save_checkpoint(self, checkpoint):
        assert not checkpoint["loops"]["fit_loop"]["state_dict"], "torch's loader adds no state"


def with_trainer():
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=2, **quiet)
    trainer.fit(model := Model())
    return trainer.train_dataloader, model.seen


CASES = {
    "accelerate": lambda: accelerated(shuffled()),
    "accelerate, dispatching": lambda: accelerated(DataLoader(Stream(), 3, num_workers=1)),
    "fabric": with_fabric,
    "lightning": with_trainer,
}


def run(case, scope, rank):
    torch.manual_seed(rank)  # so that a seed drawn on each rank would differ
    with scope:
        loader, seen = case()
    return loader, seen


if __name__ == "__main__":
    rank, result = accelerate.PartialState(cpu=True).process_index, {}
    for name, case in CASES.items():
        loader, ours = run(case, pinlane.install(), rank)
        result[name] = {
            "ours": ours,
            "batches": pinlane.loader_stats(loader).batches,
            "torch's": run(case, contextlib.nullcontext(), rank)[1],
            "auto": run(case, pinlane.install(num_workers="auto"), rank)[1],
        }
    report(result)
