"""Plain Lightning code: train, then resume from each checkpoint of the first two epochs."""

import json
import re
import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

import pinlane
from pinlane.integrations import _ranks
from pinlane.loader.resume.epoch import world
from tests.integrations.programs.common import SAMPLES, Noisy, Stream, ids, report
from tests.support import example_with

SAFELY = {} if lightning.__version__.startswith("2.5.") else {"weights_only": True}
CHECKPOINTS = {
    "steps": {"every_n_train_steps": 1},
    "epoch end": {},
    "validation end": {"save_on_train_epoch_end": False},
}


class Uneven(torch.utils.data.IterableDataset):
    """Its state is the next sample, so one rank's state would take another into the wrong part."""

    place = None

    def __iter__(self):
        size, rank = world()
        end = SAMPLES // size * (rank + 1)
        start, self.place = self.place, None
        for index in range(SAMPLES // size * rank if start is None else start, end):
            self.place = index + 1
            yield index, torch.rand(1)
        self.place = None

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Changing(torch.utils.data.IterableDataset):
    """Its order depends on something that no state holds."""

    backwards = False

    def __iter__(self):
        order = range(SAMPLES)[:: -1 if Changing.backwards else 1]
        return ((index, torch.zeros(1)) for index in order)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.steps = []

    def training_step(self, batch, _):
        loader = self.trainer.train_dataloader
        is_ours = not isinstance(loader, StatefulDataLoader)
        self.steps.append(
            {
                "epoch": self.current_epoch,
                "ids": ids(batch[0]) if is_ours else batch[0].tolist(),
                "noise": batch[1].flatten().tolist(),
                "restarts": loader.max_worker_restarts if is_ours else None,
            }
        )
        return self.layer(batch[1]).sum()

    def validation_step(self, batch, _):
        ids(batch)

    def predict_step(self, batch, _):
        return ids(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def trainer(ranks, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(case, ranks, folder, saving, checkpoint=None):
    lightning.seed_everything(0, workers=True)
    data = {None: Noisy, True: Stream, "own state": Uneven, "changing": Changing}[
        case.get("stream")
    ]()
    options = {"batch_size": 8 // ranks} | case.get("loader", {})
    if checkpoint is not None:
        options |= case.get("resumed with", {})
    options["shuffle"] = not case.get("stream")
    if case.get("own sampler"):
        options |= {"shuffle": None, "sampler": torch.utils.data.DistributedSampler(data)}
    if case.get("from torchdata") and checkpoint is None:
        loader = StatefulDataLoader(data, **options)
    else:
        loader = pinlane.DataLoader(data, pin_memory=True, max_worker_restarts=3, **options)
    validation = None
    if saving == "validation end":
        validation = pinlane.DataLoader(range(2), pin_memory=True)
    model = Model()
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **CHECKPOINTS[saving])
    fitter = trainer(ranks, callbacks=[saver], **case.get("trainer", {"max_epochs": 3}))
    fitter.fit(model, loader, validation, ckpt_path=checkpoint, **SAFELY)
    fitter.strategy.barrier()
    return model.steps


def run(case, ranks, folder):
    saving = case.get("saving", "steps")
    whole = fit(case, ranks, folder / "whole", saving)
    if case.get("resumed before"):  # the checkpoints then come from a run that was itself resumed
        fit(case, ranks, folder / "earlier", "epoch end")
        start = folder / "earlier" / "step=3.ckpt"
        whole = whole[:3] + fit(case, ranks, folder / "again", saving, start)
    saved = (folder / ("again" if case.get("resumed before") else "whole")).iterdir()
    steps = sorted((int(re.search(r"\d+", path.name)[0]), path) for path in saved)
    if case.get("as of 0.2") and world().rank == 0:
        for _, path in steps:
            content = torch.load(path, weights_only=True)
            del content["pinlane"]
            torch.save(content, path)
    if ranks > 1:
        torch.distributed.barrier()
    resumed = [
        (step, fit(case, ranks, folder / str(step), saving, path))
        for step, path in steps
        if step <= len(whole) * 2 // 3
    ]
    return {"whole": whole, "resumed": resumed}


def back_to_torch():
    """The steps trained after a checkpoint of step 1, before and after the manual's edit."""

    class Plain(Model):
        def training_step(self, batch, _):
            self.steps.append(self.global_step)
            return self.layer(batch[1]).sum()

    def resume(checkpoint):
        model, loader = Plain(), torch.utils.data.DataLoader(Noisy(), 8)
        fitter = trainer(1, max_epochs=2, enable_checkpointing=False)
        try:
            fitter.fit(model, loader, ckpt_path=checkpoint, **SAFELY)
        except RuntimeError as error:
            return str(error)
        return model.steps

    fit({}, 1, "back", "steps")
    Path("back/step=1.ckpt").rename("last.ckpt")
    exec(example_with("resuming.md", "for-torch.ckpt"), {"torch": torch})
    return resume("last.ckpt"), resume("for-torch.ckpt")


def changed_stream():
    """The samples and the warnings of a resume whose stream has another order."""
    case = {"stream": "changing", "trainer": {"max_epochs": 1}}
    fit(case, 1, "changing", "steps")
    Changing.backwards = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = fit(case, 1, "changed", "steps", "changing/step=1.ckpt")
    return [step["ids"] for step in steps], [str(each.message) for each in caught]


def gathered():
    """What the first rank gets of a large value, and of a rank that does not take part."""
    large = _ranks.gather("large", bytes([world().rank]) * 9_000_000)
    if large is None:
        return None
    _ranks.WAIT_SECONDS = 0.1
    return [[len(value), value[-1]] for value in large], _ranks.gather("alone", "first")


def refusal(case, ranks, folder):
    try:
        run(case | {"from torchdata": True}, ranks, Path(folder).absolute())
    except ValueError as error:
        return str(error)
    return "resumed"


def stored_sample(ranks):
    """The samples that follow a checkpoint of step 1 which an earlier pinlane has written."""
    path = Path(__file__).parents[1] / "samples" / "lightning-v1.ckpt"
    case = {"stream": "own state", "trainer": {"max_epochs": 1}}
    return [step["ids"] for step in fit(case, ranks, "stored", "steps", path)]


if __name__ == "__main__":
    ranks, cases = int(sys.argv[1]), json.loads(sys.argv[2])
    result = {name: run(case, ranks, Path(name).absolute()) for name, case in cases.items()}
    loader = pinlane.DataLoader(range(SAMPLES), 5, num_workers=1, pin_memory=True)
    result["predicted"] = trainer(ranks).predict(Model(), loader)
    if ranks == 1:
        result["back to torch"] = back_to_torch()
        result["changed stream"] = changed_stream()
    else:
        result["stored"] = stored_sample(ranks)
        result["gathered"] = gathered()
        result["refusals"] = [
            refusal({}, ranks, "refused shuffle"),
            refusal({"stream": "own state"}, ranks, "refused stream"),
        ]
    report(result)
