"""Programs that work with torch's loader, and lean on what a faster one could get wrong."""

import copyreg
import dataclasses
import itertools
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from torch.utils.data import default_collate

import pinlane
from tests.loader.datasets import Stream, Table, filled
from tests.support import assert_same, locks_much, run_python

pytestmark = pytest.mark.usefixtures("host")


def compare(dataset, then=lambda batch: batch, **options):
    options = {"num_workers": 1} | options
    ours = [then(batch) for batch in pinlane.DataLoader(dataset, pin_memory=True, **options)]
    assert_same(ours, [then(batch) for batch in stock.DataLoader(dataset, **options)])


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


def test_big_endian_arrays_arrive_in_stocks_byte_order():
    compare(range(2), collate_fn=lambda s: np.array(s * 3, ">f4"))


def test_default_collate_in_worker_init_fn():
    compare(range(2), worker_init_fn=lambda _: default_collate([filled(0), filled(1)]))


def test_what_a_data_set_collates_takes_no_room_in_the_slot():
    def clip(index):
        return default_collate([filled(index)] * 50)[0] + 1

    loader = pinlane.DataLoader(Table(2, clip), 2, num_workers=1, pin_memory=True)
    (batch,) = loader
    assert pinlane.memory_stats().reserved_bytes < 2 * batch.nbytes


@locks_much
def test_collate_fn_that_collates_on_threads():
    def threaded(samples):
        columns = [[filled(samples[0] + n, 9000 << n % 5)] * 2 for n in range(16)]
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(default_collate, columns))

    compare(range(4), collate_fn=threaded)


@locks_much
def test_joins_under_vmap():
    def doubled(samples):
        return torch.vmap(lambda row: torch.cat([row, row]))(torch.stack(samples) + 1)

    compare(Table(6, lambda i: filled(i, 50_000)), batch_size=2, collate_fn=doubled)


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


def test_generator_of_a_worker_is_closed_after_a_break(tmp_path):
    class Tidy(Stream):
        def __iter__(self):
            try:
                yield from itertools.count()
            finally:
                (tmp_path / "closed").touch()

    next(iter(pinlane.DataLoader(Tidy(0), num_workers=1)))
    assert (tmp_path / "closed").exists()


def test_stop_iteration_in_worker_init_fn_is_never_a_short_epoch():
    loader = pinlane.DataLoader(range(4), num_workers=1, worker_init_fn=lambda _: next(iter(())))
    with pytest.raises(pinlane.WorkerError, match="StopIteration"):
        list(loader)


class OtherConvention:
    """As in MosaicML's and Lightning's streaming data sets."""

    def state_dict(self, samples_seen):
        return {"seen": samples_seen}

    def load_state_dict(self, state):
        raise AssertionError


class Refusing(OtherConvention):
    def state_dict(self):
        raise OSError("not now")


class Unpicklable(OtherConvention):
    def state_dict(self):
        return {"lock": threading.Lock()}


def loader_with(mixin, part, workers):
    if part == "sampler":
        sampler = type("Sampler", (mixin, list), {})(range(4))
        return pinlane.DataLoader(range(4), sampler=sampler, num_workers=workers)
    return pinlane.DataLoader(type("Data", (mixin, list), {})(range(4)), num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("part", ["data set", "sampler"])
def test_state_dict_of_another_convention_is_left_alone(part, workers):
    loader = loader_with(OtherConvention, part, workers)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert [int(batch) for batch in loader] == [1, 2, 3]


@pytest.mark.parametrize(
    ("mixin", "part", "workers"),
    [
        (Refusing, "data set", 0),
        (Refusing, "data set", 1),
        (Refusing, "sampler", 0),
        (Unpicklable, "data set", 1),
    ],
)
def test_state_that_cannot_be_saved_fails_only_whoever_asks_for_it(mixin, part, workers):
    loader = loader_with(mixin, part, workers)
    for _ in range(2):
        assert [int(batch) for batch in loader] == [0, 1, 2, 3]
    next(iter(loader))
    with pytest.raises(pinlane.PinlaneError, match=rf"(?s){part}.*(not now|lock)"):
        loader.state_dict()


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


def test_stocks_idiom_for_ending_persistent_workers():
    loader = pinlane.DataLoader(range(2), None, num_workers=1, persistent_workers=True)
    assert list(loader) == [0, 1]
    pid = loader.stats().workers[0].pid
    loader._iterator._shutdown_workers()
    assert list(loader) == [0, 1]
    assert loader.stats().workers[0].pid != pid


def test_thread_that_loads_on_after_the_main_thread_has_ended():
    code = """
        import threading, time, pinlane
        from pinlane.loader.delivery.policy import Lending
        from tests.loader.datasets import Table, filled

        Lending.allowed = lambda self: False  # as for CUDA off the main thread

        def train():
            batches = iter(pinlane.DataLoader(Table(8, lambda i: filled(i, 99_000)), num_workers=1))
            threading.main_thread().join()
            print([time.sleep(0.02) or int(batch[0, -1]) for batch in batches])

        threading.Thread(target=train).start()
    """
    result = run_python(code)
    assert result.stdout.strip() == str(list(range(8))), result.stderr


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("workers", [0, 1])
def test_frozen_exception_keeps_its_type(workers):
    def fail(index):
        raise FrozenError(index + 7)

    with pytest.raises(FrozenError, match="index 0") as caught:
        list(pinlane.DataLoader(Table(1, fail), num_workers=workers))
    assert caught.value.code == 7


def test_indices_that_numpy_cannot_hold():
    keys = [torch.ones(2, dtype=torch.bfloat16), torch.ones(2, requires_grad=True)]
    compare(Table(2, lambda key: key.detach()), batch_size=None, sampler=keys)


def test_data_set_that_fills_in_its_index():
    def fill(record):
        record["file"] = threading.Lock()
        return record["n"]

    compare(Table(2, fill), sampler=[{"n": 0}, {"n": 1}])


@pytest.mark.parametrize("workers", [0, 1])
def test_tensor_on_a_device_passes_through_pinning(workers):
    dataset = [types.SimpleNamespace(there=torch.empty(2, device="meta"), here=torch.ones(2))]
    (batch,) = pinlane.DataLoader(dataset, None, num_workers=workers, pin_memory=True)
    assert batch.there.is_meta
    assert pinlane.is_pinned(batch.here)


def test_weights_of_a_data_set_that_is_a_module_are_not_its_position():
    class Generating(Stream, torch.nn.Module):
        pass

    loader = pinlane.DataLoader(Generating(3, int), None)
    torch.nn.Module.__init__(loader.dataset)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="fetches and drops"):
        assert list(loader) == [1, 2]


def test_restart_replays_the_indices_of_a_sampler_that_reuses_its_list(tmp_path):
    def reusing(batch):
        for batch[0] in range(4):
            yield batch

    def die_once(index):
        if index == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return index

    options = {"batch_sampler": reusing([0]), "num_workers": 1, "max_worker_restarts": 1}
    with pytest.warns(RuntimeWarning, match="Restart 1"):
        batches = list(pinlane.DataLoader(Table(4, die_once), **options))
    assert list(map(int, batches)) == [0, 1, 2, 3]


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
