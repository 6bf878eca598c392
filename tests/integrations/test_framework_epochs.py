"""With an integer seed, a loader that a framework has rebuilt goes on in that framework's epoch."""

import pytest

from tests.support import run_python

pytestmark = pytest.mark.full


def test_accelerate_resumes_and_lightning_reloads():
    run_python("""
        import accelerate, lightning, pinlane, torch

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return index + torch.rand((), dtype=torch.float64)

        def values(batches):
            return torch.cat(list(batches)).tolist()

        def torchs():
            return torch.utils.data.DataLoader(Noise(), 2, shuffle=True)

        def ours():
            return pinlane.DataLoader(Noise(), 2, shuffle=True, seed=0)

        loader = ours()
        expected = [values(loader) for _ in range(3)]

        accelerator = accelerate.Accelerator(cpu=True)
        with pinlane.install(seed=0):
            loader, partner = accelerator.prepare(torchs(), torchs())
            assert [values(loader) for _ in range(3)] == expected
            assert not set(values(partner)) & set(expected[0])
            loader = accelerator.prepare(torchs())
            loader.set_epoch(1)
            assert values(accelerator.skip_first_batches(loader, 3)) == expected[1][6:]
            loader.set_epoch(2)
            assert values(loader) == expected[2]

        class Model(lightning.LightningModule):
            def train_dataloader(self):
                return make()

            def training_step(self, batch):
                seen[self.current_epoch] += batch.tolist()

            def configure_optimizers(self):
                return None

        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        for make, options in [(ours, {}), (torchs, {"seed": 0})]:
            seen = [[], [], []]
            trainer = lightning.Trainer(
                max_epochs=3, reload_dataloaders_every_n_epochs=1, **dict.fromkeys(quiet, False)
            )
            with pinlane.install(**options):
                trainer.fit(Model())
            assert seen == expected, make
    """)
