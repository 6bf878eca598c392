"""What arrives from a worker is what torch's workers would have sent."""

import copyreg
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import pinlane
from tests.loader.datasets import Table, compare, filled
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("host")


def test_array_after_a_tensor_of_the_same_layout_stays_an_array():
    def either(samples):
        array = np.array(samples, np.uint8)
        return array if samples[0] % 4 else torch.from_numpy(array)

    compare(range(8), batch_size=2, collate_fn=either)


@pytest.mark.parametrize("first", [torch.from_numpy, np.asarray])
@pytest.mark.parametrize("second", [torch.from_numpy, np.asarray])
@pytest.mark.parametrize("join", [np.stack, lambda rows: default_collate(rows).numpy()])
def test_overlapping_leaves_that_share_no_storage_arrive_apart(join, first, second):
    def shifted(samples):
        tokens = join(samples).ravel()
        return first(tokens[:-1]), second(tokens[1:])

    def mask(batch):
        batch[1][:] = -100
        return batch

    compare(Table(2, lambda i: filled(i).numpy()), mask, batch_size=2, collate_fn=shifted)


def test_big_endian_arrays_arrive_in_torchs_byte_order():
    compare(range(2), collate_fn=lambda s: np.array(s * 3, ">f4"))


class Guarded:
    def __init__(self):
        self.lock = threading.Lock()


def test_reducer_registered_in_the_worker_is_used():
    def register(_):
        copyreg.pickle(Guarded, lambda _: (str, ("guarded",)))

    compare(range(2), collate_fn=lambda _: Guarded(), worker_init_fn=register)


class TensorWithHandle(torch.Tensor):
    def __getstate__(self):
        return {"unit": self.unit}


class SlottedTensor(torch.Tensor):
    __slots__ = ("unit",)


class ArrayWithHandle(np.ndarray):
    def __reduce__(self):
        return _with_unit, (np.asarray(self), type(self))


def _with_unit(data, kind):
    result = data.view(kind) if isinstance(data, np.ndarray) else data.as_subclass(kind)
    result.unit = "m"
    return result


@pytest.mark.parametrize("kind", [TensorWithHandle, SlottedTensor, ArrayWithHandle])
def test_subclass_that_pickles_in_its_own_way(kind):
    def collate(samples):
        data = np.array(samples) if kind is ArrayWithHandle else torch.tensor(samples)
        batch = _with_unit(data, kind)
        if kind is not SlottedTensor:
            batch.handle = threading.Lock()
        return batch

    compare(range(2), lambda b: (type(b), b.tolist(), b.unit), collate_fn=collate)


def test_thread_that_loads_on_after_the_main_thread_has_ended():
    code = """
        import threading, time, pinlane
        from pinlane.loader.delivery.policy import LendingPolicy
        from tests.loader.datasets import Table, filled

        LendingPolicy._obstacle = lambda self: "a test"  # as for CUDA off the main thread

        def train():
            batches = iter(pinlane.DataLoader(Table(8, lambda i: filled(i, 99_000)), num_workers=1))
            threading.main_thread().join()
            print([time.sleep(0.02) or int(batch[0, -1]) for batch in batches])

        threading.Thread(target=train).start()
    """
    result = run_python(code)
    assert result.stdout.strip() == str(list(range(8))), result.stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_tensor_on_a_device_passes_through_pinning(workers):
    def collate(_):
        return types.SimpleNamespace(there=torch.empty(2, device="meta"), here=torch.ones(2))

    (batch,) = pinlane.DataLoader([0], num_workers=workers, collate_fn=collate, pin_memory=True)
    assert batch.there.is_meta
    assert pinlane.is_pinned(batch.here)
