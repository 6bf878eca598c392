"""The Trainer with the mixin and without: two epochs, a resume in each, and an evaluation."""

import sys

import transformers

from pinlane.integrations.transformers import TrainerMixin
from tests.integrations.programs.common import report, watch_iterators
from tests.integrations.programs.text import fingerprint, table_and_collator, tiny_model

delivered = watch_iterators()


class Stock(transformers.Trainer):
    def compute_loss(self, model, inputs, *arguments, **options):
        self.seen.append(inputs["labels"].tolist())
        assert (self.seen[-1] in delivered) == isinstance(self, TrainerMixin)
        self.types.add(type(inputs).__name__)
        return super().compute_loss(model, inputs, *arguments, **options)


class Ours(TrainerMixin, Stock):
    loader_options = {"max_worker_restarts": 3}  # noqa: RUF012


def new_trainer(kind, folder, table, collator):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=4 // int(sys.argv[1]),
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        dataloader_num_workers=2,
        save_steps=1,
        learning_rate=0.01,
        report_to="none",
        disable_tqdm=True,
    )
    arguments.dataloader_pin_memory = kind is Ours  # use_cpu has turned it off
    trainer = kind(tiny_model(), arguments, collator, table, table)
    trainer.seen, trainer.types = [], set()
    delivered.clear()
    return trainer


def run(kind, *text):
    name, result = kind.__name__, {}
    for step in (0, 1, 3, 4):
        trainer = new_trainer(kind, f"{name}{step}", *text)
        trainer.train(f"{name}0/checkpoint-{step}" if step else None)
        trainer.accelerator.wait_for_everyone()
        result[step] = {"seen": trainer.seen, "weights": fingerprint(trainer.model)}
    trainer.seen = []
    delivered.clear()
    result["loss"] = trainer.evaluate()["eval_loss"]
    result["evaluated"], trainer.seen = trainer.seen, []
    delivered.clear()
    result["predicted"] = trainer.predict(text[0]).label_ids.tolist()
    result["types"] = sorted(trainer.types)
    return result


if __name__ == "__main__":
    text = table_and_collator()
    restarts = new_trainer(Ours, "options", *text).get_train_dataloader().max_worker_restarts
    report({"ours": run(Ours, *text), "stock": run(Stock, *text), "restarts": restarts})
