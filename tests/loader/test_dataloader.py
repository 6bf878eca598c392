"""The public class: subclasses, changed options, and closing."""

import pickle
import threading
import time
import weakref

import pytest
import torch.utils.data as stock

import pinlane
from pinlane.loader.options import EXTRA_NAMES
from pinlane.testing import Sim
from tests.loader.datasets import Table, filled

pytestmark = pytest.mark.usefixtures("host")


def test_persistent_workers_end_when_num_workers_becomes_zero():
    dataset = Table(1, lambda _: stock.get_worker_info() is None)
    loader = pinlane.DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    assert list(loader) == [False]
    loader.num_workers = 0
    assert list(loader) == [True]


def test_subclass_keeps_its_own_attributes():
    class Moving(pinlane.DataLoader):
        def __init__(self, dataset):
            self.device = "cpu"
            super().__init__(dataset, None)
            self._accelerator = self._config = self._session = self._loaded = "mine"

    loader = Moving(range(2))
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == [0, 1]
    assert (loader.device, loader._session, loader._loaded) == ("cpu", "mine", "mine")


def test_torchs_idiom_for_ending_persistent_workers():
    loader = pinlane.DataLoader(range(2), None, num_workers=1, persistent_workers=True)
    assert list(loader) == [0, 1]
    pid = loader.stats().workers[0].pid
    loader._iterator._shutdown_workers()
    assert list(loader) == [0, 1]
    assert loader.stats().workers[0].pid != pid


@pytest.mark.parametrize("restarts", [0, 1])
def test_close_from_another_thread_ends_a_wait_and_starts_no_worker(restarts):
    dataset = Table(4, lambda _: time.sleep(0.5))
    loader = pinlane.DataLoader(dataset, None, num_workers=1, max_worker_restarts=restarts)
    batches, closer = iter(loader), threading.Timer(0.1, loader.close)
    closer.start()
    with pytest.raises(pinlane.WorkerError, match="it was closed"):
        next(batches)
    closer.join()
    assert loader.stats().restarts == 0


class TwoDevices(Sim):
    def device_count(self):
        return 2

    def _make_stream(self, index, *, default):
        stream = super()._make_stream(index, default=default)
        stream.device = index
        return stream

    def array_of(self, view, stream):
        array = super().array_of(view, stream)
        array.device = stream.device
        return array


def test_a_new_device_takes_effect_with_persistent_workers():
    pinlane.register_accelerator("two", TwoDevices)
    with pinlane.use_accelerator("two") as hooks:
        loader = pinlane.DataLoader(Table(4, filled), num_workers=1, persistent_workers=True)
        for loader.device in ("two:0", "two:1", None, 1, 0, "cpu"):
            expected = {"two:0": 0, "two:1": 1, None: "cpu"}.get(loader.device, loader.device)
            assert [str(batch.device) for batch in loader] == [str(expected)] * 4
        hooks.synchronize()
        loader.close()


def test_the_loader_has_no_attributes_but_torchs_and_its_options():
    loader = pinlane.DataLoader(range(4), num_workers=1)
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 4
    extra = vars(loader).keys() - vars(stock.DataLoader(range(4))).keys()
    assert extra == set(EXTRA_NAMES)


def test_a_pickled_loader_keeps_a_loaded_state():
    loader = pinlane.DataLoader(range(4), None)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert list(pickle.loads(pickle.dumps(loader))) == list(loader) == [1, 2, 3]


def test_a_dropped_loader_frees_its_dataset():
    loader = pinlane.DataLoader(Table(2, int), num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 2
    dataset = weakref.ref(loader.dataset)
    del loader
    assert dataset() is None
