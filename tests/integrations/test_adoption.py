"""`install`, `adopt` and `loader_stats`, on torch's own class and on subclasses of it."""

import gc
import os
import pickle
import types
import weakref

import pytest
import torch
import torch.utils.data as stock

import pinlane
from pinlane.integrations import adoption
from pinlane.loader.iterator import LoaderIterator
from pinlane.loader.sampling.seeds import seed_globals
from tests.loader import subclasses
from tests.loader.datasets import Table
from tests.support import assert_same, run_python


@pytest.fixture(autouse=True)
def _torch_is_left_as_it_was(host):
    yield
    assert not adoption._installed
    adoption._hooks.restore()  # those of `adopt`


class Counting(stock.IterableDataset):
    def __iter__(self):
        return iter(range(4))


def is_driven(loader):
    return isinstance(iter(loader), LoaderIterator)


def epochs(loader):
    seed_globals(0)
    return [list(loader), list(loader), torch.rand(1)]


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("kind", [stock.DataLoader, subclasses.wrapping(stock.DataLoader)])
def test_loaders_made_before_and_after_give_the_same_batches(kind, arguments):
    def make():
        return kind(Table(6), 2, shuffle=True, **arguments)

    expected, before = epochs(make()), make()
    with pinlane.install():
        for loader in (before, make()):
            assert_same(epochs(loader), expected)
            assert pinlane.loader_stats(loader).batches == 6
    adopted = make()
    assert pinlane.adopt(adopted) is adopted
    assert_same(epochs(adopted), expected)
    assert pinlane.loader_stats(adopted).batches == 6


def test_install_acts_at_once_and_the_latest_counts_until_it_is_undone():
    original, loader = stock.DataLoader._get_iterator, stock.DataLoader(range(20), None, True)
    seeded = list(pinlane.DataLoader(range(20), None, True, seed=2))
    outer = pinlane.install(seed=1)
    assert is_driven(loader)
    with outer:
        with pinlane.install(seed=2):
            assert list(stock.DataLoader(range(20), None, True)) == seeded
        assert list(stock.DataLoader(range(20), None, True)) != seeded
        assert is_driven(loader)
        list(loader)
    assert stock.DataLoader._get_iterator is original
    assert pinlane.loader_stats(loader).batches == 20


def test_adopt_covers_one_loader_and_outlasts_an_installation():
    one, other = pinlane.adopt(stock.DataLoader(range(2))), stock.DataLoader(range(2))
    with pinlane.install():
        pass
    assert (is_driven(one), is_driven(other)) == (True, False)
    with pytest.raises(ValueError, match="neither install"):
        pinlane.loader_stats(other)


def test_a_loaders_class_and_attributes_stay_its_own():
    class Own(stock.DataLoader):
        device, seed, fence, concurrency = "meta", "mine", 7, -1
        __hash__ = None

    loader = Own(Table(4), 2, pin_memory=True)
    attributes = dict(vars(loader))
    batch = next(iter(pinlane.adopt(loader, max_worker_restarts=1)))
    assert batch[0].device.type == "cpu"
    assert pinlane.is_pinned(batch)
    assert (type(loader), vars(loader)) == (Own, attributes)
    assert not hasattr(loader, "state_dict")

    plain = pinlane.adopt(stock.DataLoader(range(2)))
    list(plain)
    assert b"pinlane" not in pickle.dumps(plain)


def test_options_take_effect(tmp_path):
    def dies_once(index):
        if index == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return index

    loader = stock.DataLoader(Table(4, dies_once), None, num_workers=1)
    with pinlane.install(max_worker_restarts=1), pytest.warns(RuntimeWarning, match="Restart 1"):
        assert list(loader) == [0, 1, 2, 3]


def test_auto_workers_follow_torchs_seed_and_leave_the_attribute_alone():
    def run(seed):
        torch.manual_seed(seed)
        loader = stock.DataLoader(range(20), None, shuffle=True)
        order = list(loader)
        assert loader.num_workers == 0 < len(pinlane.loader_stats(loader).workers)
        return order

    with pinlane.install(num_workers="auto"):
        assert run(0) == run(0) != run(1)


@pytest.mark.parametrize(
    "option", [{"concurrency": 4}, {"max_skipped_samples": 1}, {"num_workers": "auto"}], ids=str
)
def test_an_option_that_cannot_serve_a_loader_is_reported_once_or_refused(option):
    loader, (name,) = stock.DataLoader(Counting(), None), option
    with pinlane.install(**option):
        with pytest.warns(RuntimeWarning, match=f"does not get {name}=") as caught:
            assert list(loader) == [0, 1, 2, 3]
        assert caught[0].filename == __file__
        assert list(loader) == [0, 1, 2, 3]
    assert pinlane.loader_stats(loader).batches == 8
    with pytest.raises(ValueError, match=f"does not get {name}="):
        pinlane.adopt(loader, **option)


def test_pinlanes_own_loader_keeps_its_options_and_says_so():
    loader = pinlane.DataLoader(range(2), None, seed=1)
    with pinlane.install(seed=1):
        assert list(loader) == [0, 1]
    with pinlane.install(seed=2), pytest.warns(RuntimeWarning, match="in its constructor"):
        assert list(loader) == [0, 1]
    assert pinlane.adopt(loader) is loader
    assert pinlane.loader_stats(loader).batches == loader.stats().batches == 4


def test_torchs_running_workers_are_kept_by_install_and_replaced_by_adopt():
    loader = stock.DataLoader(range(3), None, num_workers=1, persistent_workers=True)
    list(loader)
    with pinlane.install():
        with pytest.warns(RuntimeWarning, match="already started its persistent workers"):
            assert list(loader) == [0, 1, 2]
        with pytest.raises(ValueError, match="already started"):
            pinlane.loader_stats(loader)
    assert list(pinlane.adopt(loader)) == [0, 1, 2]
    assert pinlane.loader_stats(loader).batches == 3


def test_new_options_reach_our_persistent_workers():
    dataset = Table(3, lambda index: 2 // index)
    loader = pinlane.adopt(stock.DataLoader(dataset, 3, num_workers=1, persistent_workers=True))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    with pytest.warns(RuntimeWarning, match="left index 0 out"):
        assert next(iter(pinlane.adopt(loader, max_skipped_samples=1))).tolist() == [2, 1]


def test_a_class_with_its_own_iterator_stays_with_torch_and_says_so():
    class Own(stock.DataLoader):
        def _get_iterator(self):
            return stock.dataloader._SingleProcessDataLoaderIter(self)

    loader = Own(range(2), None)
    with pinlane.install(), pytest.warns(RuntimeWarning, match="makes its own iterator"):
        assert list(loader) == [0, 1]
    with pytest.raises(ValueError, match="makes its own iterator"):
        pinlane.loader_stats(loader)


def test_a_loader_that_never_makes_another_iterator_says_so():
    class Endless(stock.DataLoader):  # as timm's multi-epoch loader, and Ultralytics'
        def __init__(self):
            super().__init__(range(4), None)
            self.iterator = super().__iter__()

        def __iter__(self):
            return self.iterator

    loader = Endless()
    with pinlane.install(), pytest.raises(ValueError, match="keeps an iterator"):
        pinlane.loader_stats(loader)
    with pytest.warns(RuntimeWarning, match="keeps an iterator"):
        assert list(pinlane.adopt(loader)) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="keeps an iterator"):
        pinlane.loader_stats(loader)


def test_a_subclass_that_only_poses_as_a_loader_is_a_wrapper():
    class Poser(stock.DataLoader):
        def __init__(self, loader):
            self.loader = loader

    wrapper = pinlane.adopt(Poser(stock.DataLoader(range(3))))
    assert len(list(wrapper.loader)) == pinlane.loader_stats(wrapper).batches == 3


def test_thread_workers_stay_with_torch_and_say_so():
    run_python("""
        import pytest, torch, pinlane
        from tests.loader.subclasses import Threads

        loader = torch.utils.data.DataLoader(
            range(3), None, num_workers=1, multiprocessing_context=Threads()
        )
        with pinlane.install(), pytest.warns(RuntimeWarning, match="threads, not processes"):
            assert list(loader) == [0, 1, 2]
        with pytest.raises(ValueError, match="threads, not processes"):
            pinlane.adopt(loader, seed=1)
    """)


def test_a_loader_inside_a_worker_is_left_alone():
    dataset = Table(1, lambda _: is_driven(stock.DataLoader(range(2))))
    with pinlane.install(seed=0):
        assert list(stock.DataLoader(dataset, None, num_workers=1)) == [False]


def test_wrappers_are_looked_through():
    loader = stock.DataLoader(range(3))
    wrapper = types.SimpleNamespace(loader=types.SimpleNamespace(_dataloader=loader))
    assert pinlane.adopt(wrapper) is wrapper
    list(loader)
    assert pinlane.loader_stats(wrapper).batches == 3


def test_a_dropped_loader_frees_its_dataset_and_record():
    loader = pinlane.adopt(stock.DataLoader(Table(2, int), num_workers=1, persistent_workers=True))
    list(loader)
    dataset = weakref.ref(loader.dataset)
    record = weakref.ref(adoption._records.get(loader))
    del loader
    assert dataset() is None
    assert record() is None


def test_a_loader_that_is_dropped_in_mid_epoch_frees_its_dataset_at_once():
    loader = pinlane.adopt(stock.DataLoader(Table(6, int), 2))
    dataset = weakref.ref(loader.dataset)
    gc.disable()
    try:
        next(iter(loader))
        del loader
        assert dataset() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pinlane.install(batch_size=2), TypeError, "got batch_size"),
        (lambda: pinlane.install(concurrency=0), ValueError, "from 1 up"),
        (lambda: pinlane.install(num_workers=4), ValueError, "only be 'auto'"),
        (lambda: pinlane.adopt([1, 2]), TypeError, "got a list"),
        (lambda: pinlane.loader_stats(None), TypeError, "got a NoneType"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert not is_driven(stock.DataLoader(range(2)))
