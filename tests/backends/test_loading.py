"""The loader, with real workers, on each rig."""

import contextlib
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pinlane
from pinlane.accelerator.fences import PASSED
from tests.backends.rigs import under

GPUS = "cuda", "rocm"
BATCHES, BATCH_SIZE = 24, 4


class Numbered(torch.utils.data.Dataset):
    """Every element of a batch is the batch's number, from 1."""

    def __len__(self):
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index):
        number = index // BATCH_SIZE + 1
        return torch.full((32768,), number, dtype=torch.int32), number


def load(dataset=None, **options):
    options = {"batch_size": BATCH_SIZE, "num_workers": 2, "pin_memory": True} | options
    return pinlane.DataLoader(dataset or Numbered(), **options)


def train(rig, loader, *stream, check=pinlane.is_pinned):
    """Start a copy of each batch and drop it at once. Returns how many arrived wrong."""
    copies = []
    for images, labels in loader:
        assert check(images)
        copies.append((rig.read_later(images, *stream), rig.read_later(labels, *stream)))
    rig.synchronize()
    assert len(copies) == BATCHES
    return sum(any((part != n).any() for part in copy) for n, copy in enumerate(copies, 1))


def is_copied(rig):
    return lambda batch: pinlane.is_pinned(batch) and not rig.is_registered(batch)


def take_the_fence_out(hooks):
    hooks.synchronize = lambda index=None: None
    hooks.record_stream_fence = lambda: PASSED
    if hasattr(hooks, "record_fence"):
        hooks.record_fence = lambda: PASSED


def assert_safe_only_if(fenced, run):
    """Without the fence, the driver may also object to losing memory that a copy still reads."""
    if not fenced:
        take_the_fence_out(hooks := pinlane.current_accelerator())
        hooks.unregister = hooks.free = lambda ptr, nbytes: None
    wrong = run()
    assert wrong == 0 if fenced else wrong > BATCHES // 3


@pytest.mark.parametrize("fenced", [True, False])
@under("cuda")
def test_cuda_lends_its_slots_behind_a_context_event(rig, fenced):
    rig.set_device(0)
    loader = load()
    assert_safe_only_if(fenced, lambda: train(rig, loader, rig.stream(), check=rig.is_registered))
    assert rig.count("registrations") < BATCHES // 2


@pytest.mark.parametrize("fenced", [True, False])
@under("cuda", STANDIN_VERSION="12040")
def test_an_older_cuda_driver_gets_one_copy(rig, fenced):
    rig.set_device(0)
    assert_safe_only_if(fenced, lambda: train(rig, load(), rig.stream(), check=is_copied(rig)))
    assert rig.count("registrations") == 0


@pytest.mark.parametrize("fenced", [True, False])
@under("rocm")
def test_rocm_gets_one_copy(rig, fenced):
    rig.set_device(0)
    assert_safe_only_if(fenced, lambda: train(rig, load(), rig.stream(), check=is_copied(rig)))
    assert rig.count("registrations") == 0


@pytest.mark.parametrize("fenced", [True, False])
@under(*GPUS)
def test_a_promise_of_the_current_stream_lends_on_any_driver(rig, fenced):
    rig.set_device(0)
    loader = load(fence="current_stream")
    copies = []

    def run():
        for images, _ in loader:
            assert rig.is_registered(images)
            copies.append(rig.read_later(images))
        rig.synchronize()
        return sum((copy != n).any() for n, copy in enumerate(copies, 1))

    assert_safe_only_if(fenced, run)


@under(*GPUS, STANDIN_REGISTER_ERROR="801")
def test_a_refused_registration_costs_one_copy_and_one_warning(rig):
    rig.set_device(0)
    loader = load(fence="current_stream" if rig.name == "rocm" else "all_streams")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for _ in range(2):
            assert train(rig, loader, check=is_copied(rig)) == 0
    (warning,) = caught
    assert "refused to register" in str(warning.message)
    assert "error 801" in str(warning.message)
    assert loader.stats().unpinned_batches == 0


@under(*GPUS)
def test_batches_taken_and_dropped_during_a_capture_leave_it_whole(rig):
    rig.set_device(0)
    batches, stream = iter(load()), rig.stream()
    copies = [rig.read_later(next(batches)[0], stream) for _ in range(4)]
    with rig.capture(blocking=True):
        copies += [rig.read_later(next(batches)[0], stream) for _ in range(12)]
    copies += [rig.read_later(images, stream) for images, _ in batches]
    rig.synchronize()
    assert [set(copy.flat) for copy in copies] == [{n} for n in range(1, BATCHES + 1)]


@under("cuda")
def test_a_capture_on_torchs_current_stream_is_seen(rig):
    rig.fake_torch_build()
    rig.set_device(0)
    batches = iter(load())
    next(batches)
    with rig.capture():
        before = rig.count("context_events")
        for _ in range(8):
            next(batches)
        assert rig.count("context_events") == before
    assert sum(1 for _ in batches) == BATCHES - 9
    assert rig.count("context_events") > before


@pytest.mark.parametrize("torch_pool", [False, True])
@under(*GPUS)
def test_a_loader_on_a_second_thread_leaves_the_main_threads_capture_whole(rig, torch_pool):
    cuda = rig.fake_torch_build() if torch_pool else None
    rig.set_device(0)

    def numbers():
        return [int(images[0, 0]) for images, _ in load() if pinlane.is_pinned(images)]

    with rig.capture(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(numbers).result() == list(range(1, BATCHES + 1))
    assert not torch_pool or cuda.pool_allocations >= BATCHES


@contextlib.contextmanager
def capture_on_a_second_thread(rig):
    began, may_end = threading.Event(), threading.Event()

    def capture():
        rig.set_device(0)
        with rig.capture():
            began.set()
            may_end.wait()

    with ThreadPoolExecutor(1) as pool:
        captured = pool.submit(capture)
        assert began.wait(30)
        try:
            yield
        finally:
            may_end.set()
        captured.result()


@pytest.mark.parametrize(("workers", "torch_pool"), [(2, False), (2, True), (0, True)])
@under(*GPUS)
def test_the_current_stream_fence_leaves_a_second_threads_capture_whole(rig, workers, torch_pool):
    if torch_pool:
        rig.fake_torch_build()
    loader = load(fence="current_stream", num_workers=workers)
    rig.set_device(0)
    with capture_on_a_second_thread(rig):
        copies = [rig.read_later(images) for images, _ in loader]
    rig.synchronize()
    assert [set(copy.flat) for copy in copies] == [{n} for n in range(1, BATCHES + 1)]


@under(*GPUS)
def test_rank_one_never_touches_gpu_zero(rig):
    rig.set_device(1)
    assert train(rig, load(), rig.stream()) == 0
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: all(map(pinlane.is_pinned, load()))).result()
    pinlane.empty_cache()
    assert rig.touched() == [1]
    assert rig.count("pinned_ranges") == 0


@under("rocm", LOCAL_RANK="1")
def test_torchs_pool_is_kept_off_gpu_zero_before_a_rank_has_chosen(rig):
    cuda = rig.fake_torch_build()
    assert all(map(pinlane.is_pinned, load()))
    assert cuda.pool_allocations >= BATCHES
    assert rig.touched() == [1]


class Meddling(Numbered):
    """Inherits pinned memory from the trainer, drops it, and asks for more."""

    def __init__(self):
        self.inherited = pinlane.pin_memory(torch.ones(1 << 20))

    def __getitem__(self, index):
        assert not pinlane.is_pinned(self.inherited)
        self.inherited = torch.ones(1)
        pinlane.empty_cache()
        assert not pinlane.is_pinned(pinlane.pin_memory(self.inherited))  # the trainer pins it
        with pytest.raises(pinlane.AcceleratorUnavailableError, match="forked"):
            pinlane.to_device(self.inherited)
        return super().__getitem__(index)


@under(*GPUS, "mps")
def test_a_forked_worker_never_calls_the_driver(rig):
    if rig.name != "mps":
        rig.set_device(0)
    loader = load(Meddling(), multiprocessing_context="fork")
    for _ in range(2):  # the second fork inherits slots and fences
        assert train(rig, loader) == 0


@under(*GPUS)
def test_a_loader_that_does_not_pin_starts_no_driver(rig):
    del os.environ["PINLANE_ACCELERATOR"]
    rig.fake_torch_build()
    assert sum(1 for _ in load(pin_memory=False)) == BATCHES
    assert not rig.count("started"), "as with torch's loader, so that forked workers may start it"


@pytest.mark.parametrize(
    ("pin", "fenced"),
    [
        (True, True),
        pytest.param(True, False, marks=pytest.mark.full),
        pytest.param(False, True, marks=pytest.mark.full),
        pytest.param(False, False, marks=pytest.mark.full),
    ],
)
@under("mps", PINLANE_ACCELERATOR="")
def test_mps_loads_without_a_warning_and_fences_pinned_or_not(rig, pin, fenced):
    loader = load(pin_memory=pin)

    def run():
        return train(rig, loader, check=lambda batch: pinlane.is_pinned(batch) is pin)

    assert_safe_only_if(fenced, run)


@pytest.mark.full
@under("mps", PINLANE_ACCELERATOR="")
def test_mps_batches_too_small_for_a_slot_are_fenced_without_pin_memory(rig):
    rows = torch.arange(200).repeat_interleave(512).view(200, 512)
    loader = pinlane.DataLoader(rows, 2, num_workers=2)
    copies = [rig.read_later(batch) for batch in loader]
    rig.synchronize()
    assert torch.equal(torch.cat(list(map(torch.from_numpy, copies))), rows)


@pytest.mark.parametrize("workers", [0, 2])
@under("torch", PINLANE_ACCELERATOR="")
def test_torch_itself_calls_the_batches_pinned(rig, workers):
    by_torch = torch.utils.data.DataLoader(Numbered(), BATCH_SIZE, pin_memory=True)
    loader = load(num_workers=workers)
    for ours, theirs in zip(loader, by_torch, strict=True):
        assert all(tensor.is_pinned() for tensor in ours)
        assert ours[0].untyped_storage().resizable(), "torch's own storage, whose copies it tracks"
        assert all(map(torch.equal, ours, theirs))
    assert rig.locked_bytes()


class OwnBatch:
    def __init__(self, samples):
        self.images = torch.stack([image for image, _ in samples])
        self.pinned_in = None

    def pin_memory(self):
        self.images, self.pinned_in = self.images.pin_memory(), os.getpid()
        return self


@pytest.mark.parametrize("workers", [0, 2])
@under("torch")
def test_a_batchs_own_pin_memory_is_called(rig, workers):
    found = [
        (batch.pinned_in, batch.images.is_pinned(), int(batch.images[0, 0]))
        for batch in load(num_workers=workers, collate_fn=OwnBatch)
    ]
    assert found == [(os.getpid(), True, n) for n in range(1, BATCHES + 1)]
