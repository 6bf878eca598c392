"""What must work on Windows. Run it there, or under Wine: `python -m tests.loader.on_windows`."""

import multiprocessing
import warnings

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import pinlane
from pinlane.cli.main import main as command
from pinlane.loader.options import EXTRA_NAMES


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.names = pinlane.SharedList(f"sample {index}" for index in range(10))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return torch.rand(2000) + index, self.names[index]


def two_epochs(loader):
    torch.manual_seed(0)
    return [*loader, *loader]


def assert_as_torch(batches, **options):
    expected = two_epochs(torch.utils.data.DataLoader(Noisy(), 4, True, **options))
    for (images, names), (their_images, their_names) in zip(batches, expected, strict=True):
        assert torch.equal(images, their_images)
        assert names == their_names


def check_pinning():
    for source in (np.arange(300_000), torch.rand(1000, 50), {"nested": [torch.ones(3)]}):
        pinned = pinlane.pin_memory(source)
        assert pinlane.is_pinned(pinned)
        assert not pinlane.is_pinned(source)
        torch.testing.assert_close(pinned, source, rtol=0, atol=0)
    array = pinlane.pin_in_place(np.ones(5000))
    assert pinlane.is_pinned(array)
    pinlane.unpin(array)
    assert not pinlane.is_pinned(array)


def check_everything_works_without_workers():
    loader = pinlane.DataLoader(Noisy(), 4, True, pin_memory=True, track_rng=True)
    assert_as_torch(two_epochs(loader))
    assert all(pinlane.is_pinned(images) for images, _ in loader)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), [names for _, names in batches]
    loader.load_state_dict(state)
    assert [names for _, names in loader] == rest
    seeded = [pinlane.DataLoader(Noisy(), 4, True, seed=1, max_skipped_samples=1) for _ in "ab"]
    assert all(torch.equal(one[0], other[0]) for one, other in zip(*seeded, strict=True))
    threaded = pinlane.DataLoader(Noisy(), 10, concurrency=3, pin_memory=True)
    assert [list(names) for _, names in threaded] == [list(threaded.dataset.names)]


def check_workers_give_torchs_batches_with_one_warning():
    for persistent in (False, True):
        options = {"num_workers": 2, "persistent_workers": persistent}
        loader = pinlane.DataLoader(Noisy(), 4, True, fence="current_stream", **options)
        with pytest.warns(RuntimeWarning, match="torch's own iterator.* Windows") as said:
            batches = two_epochs(loader)
        assert [each.filename for each in said if each.category is RuntimeWarning] == [__file__]
        assert_as_torch(batches, **options)
    assert len(multiprocessing.active_children()) == 2
    loader.close()
    assert not multiprocessing.active_children()


def check_an_option_that_is_set_later_is_refused():
    with pinlane.DataLoader(range(2), num_workers=1, persistent_workers=True) as loader:
        with pytest.warns(RuntimeWarning, match="Windows"):
            list(loader)
        loader.seed = 1
        with pytest.raises(pinlane.PinlaneError, match="Leave out seed=1"):
            iter(loader)


def check_whatever_needs_our_workers_is_refused():
    with pytest.raises(pinlane.PinlaneError, match=r'Windows.*Leave out num_workers="auto"'):
        iter(pinlane.DataLoader(range(4), num_workers="auto"))
    # These have checks of their own, which come first.
    apart = {"cache", "cache_dir", "fuse_transforms", "prefetch_next_epoch", "worker_method"}
    apart.add("ray_options")
    for name in set(EXTRA_NAMES) - {"fence"} - apart:
        with pytest.raises(pinlane.PinlaneError, match=f"Windows.*Leave out {name}=2"):
            iter(pinlane.DataLoader(range(4), num_workers=1, **{name: 2}))
    with pytest.raises(ValueError, match="cache= does not work on Windows"):
        pinlane.DataLoader(range(4), cache="1MiB")
    early = {"seed": 0, "persistent_workers": True, "prefetch_next_epoch": True}
    with pytest.raises(pinlane.PinlaneError, match=r"Windows.*prefetch_next_epoch=True"):
        iter(pinlane.DataLoader(range(4), num_workers=1, **early))
    loader, state = pinlane.DataLoader(range(4), num_workers=1), {"any": "state"}
    calls = {"state_dict": (), "load_state_dict": (state,), "set_epoch": (1,)}
    for name, arguments in calls.items():
        with pytest.raises(pinlane.PinlaneError, match=rf"Windows.*num_workers=0.* {name}\(\)"):
            getattr(loader, name)(*arguments)


def check_the_doctor_names_torchs_workers():
    assert "torch's workers" in CliRunner().invoke(command, ["doctor"]).output


def main():
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This DataLoader will create|This process")
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print(name, "passed", flush=True)


if __name__ == "__main__":
    main()
