"""The Trainer with random augmentation and dropout: a whole run, then one from each checkpoint."""

import json
import sys
import warnings
from pathlib import Path

import torch
import transformers

from pinlane.integrations.transformers import TrainerMixin
from tests.integrations.programs.common import SAMPLES, report
from tests.loader.datasets import ResumableStream, Table, noise

RANKS = int(sys.argv[1])


def sample(index):
    return {"index": index, "noise": torch.tensor([noise()])}


class Model(torch.nn.Linear):
    def forward(self, index, noise):
        kept = torch.nn.functional.dropout(noise)
        self.seen.append([index.tolist(), noise.flatten().tolist(), kept.flatten().tolist()])
        return {"loss": super().forward(kept).sum()}


def train(case, folder, checkpoint=None):
    transformers.set_seed(1 if checkpoint else 0)  # a resumed run must not depend on this
    model = Model(1, 1)
    model.seen = []
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=7,
        per_device_train_batch_size=4 // RANKS,
        gradient_accumulation_steps=2,
        save_steps=1,
        report_to="none",
        disable_tqdm=True,
        **case.get("arguments", {}),
    )
    data = (ResumableStream if case.get("stream") else Table)(SAMPLES, sample)
    kind = type("Ours", (TrainerMixin, transformers.Trainer), {"loader_options": case["options"]})
    trainer = kind(model, arguments, train_dataset=data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    said = [str(each.message) for each in caught if "loader's state" in str(each.message)]
    return {"seen": model.seen, "warnings": said}


def run(name, case):
    runs = {0: train(case, f"{name}0")}
    if case.get("without states"):
        for file in Path(f"{name}0").glob("*/pinlane_loader_*"):
            file.unlink()
    for step in (1, 3, 5):
        runs[step] = train(case, f"{name}{step}", f"{name}0/checkpoint-{step}")
    runs[2] = train(case, f"{name}2", f"{name}1/checkpoint-2")  # saved by a resumed run
    return runs


if __name__ == "__main__":
    report({name: run(name, case) for name, case in json.loads(sys.argv[2]).items()})
