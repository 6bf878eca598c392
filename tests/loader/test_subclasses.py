"""What libraries do to a DataLoader and its iterator, done to pinlane's."""

import psutil
import pytest
import torch
import torch.utils.data as stock

import pinlane
from pinlane.integrations._arguments import torch_arguments
from pinlane.loader.dataloader import extra_options
from pinlane.loader.options import EXTRA_NAMES, ExtraOptions
from tests.loader import subclasses
from tests.loader.datasets import Table
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("host")


@pytest.mark.parametrize("when", ["before", "after", "property"])
def test_a_subclasss_own_attributes_are_never_options(when):
    class Own(pinlane.DataLoader):
        def __init__(self, *arguments, **options):
            vars(self).update(dict.fromkeys(EXTRA_NAMES if when == "before" else (), "meta"))
            super().__init__(*arguments, **options)
            vars(self).update(dict.fromkeys(EXTRA_NAMES if when == "after" else (), "meta"))

    for name in EXTRA_NAMES if when == "property" else ():
        setattr(Own, name, property(lambda _: "meta"))
    loader = Own(range(4), 2)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert extra_options(loader) == ExtraOptions()
    assert {getattr(loader, name) for name in EXTRA_NAMES} == {"meta"}
    assert extra_options(Own(range(4), device="cpu")) == ExtraOptions(device="cpu")


def test_a_wrapped_iterator_keeps_its_persistent_workers():
    loader = subclasses.wrapping(pinlane.DataLoader)(
        range(3), None, num_workers=1, persistent_workers=True
    )
    assert list(loader) == [0, 2, 4]
    pid = loader.stats().workers[0].pid
    assert list(loader) == [0, 2, 4]
    assert loader.stats().workers[0].pid == pid


@pytest.mark.full
def test_thread_workers_are_left_to_torch_and_our_options_are_refused():
    run_python("""
        import pytest, pinlane
        from tests.loader.subclasses import Threads

        def loader(**options):
            return pinlane.DataLoader(
                range(3), None, num_workers=1, multiprocessing_context=Threads(), **options
            )

        with pytest.warns(RuntimeWarning, match="threads, not processes"):
            assert list(loader()) == [0, 1, 2]
        with pytest.raises(pinlane.PinlaneError, match="threads, not processes"):
            iter(loader(seed=1))
        with pytest.raises(pinlane.PinlaneError, match="state_dict"):
            loader().state_dict()
    """)


@pytest.mark.parametrize("terminate", [False, True])
def test_workers_can_be_ended_as_ultralytics_does(terminate):
    iterator = iter(pinlane.DataLoader(range(100), num_workers=2))
    next(iterator)
    workers = iterator._workers
    assert [worker.is_alive() for worker in workers] == [True, True]
    for worker in workers if terminate else ():
        worker.terminate()
        worker.join(30)
        assert not worker.is_alive()
    iterator._shutdown_workers()
    assert not any(worker.is_alive() or psutil.pid_exists(worker.pid) for worker in workers)


def test_an_iterator_without_workers_is_recognised_as_torchs_is():
    iterator = iter(pinlane.DataLoader(range(2)))
    assert isinstance(iterator, stock.dataloader._BaseDataLoaderIter)
    assert not hasattr(iterator, "_workers")


@pytest.mark.parametrize("workers", [0, 1])
def test_the_warning_about_a_length_is_worded_as_torchs(workers):
    class Longer(stock.IterableDataset):
        def __iter__(self):
            return iter(range(2))

        def __len__(self):
            return 1

    dataset, messages = Longer(), []
    for kind in (pinlane.DataLoader, stock.DataLoader):
        loader = kind(dataset, None, num_workers=workers)
        assert len(loader) == 1
        with pytest.warns(UserWarning, match="Length of") as caught:
            list(loader)
        messages.append([str(each.message) for each in caught])
    assert messages[0] == messages[1]


def test_an_argument_of_a_newer_torch_is_passed_on_and_never_ignored(monkeypatch):
    with pytest.raises(TypeError, match="novelty"):
        pinlane.DataLoader(range(2), novelty="on")
    monkeypatch.setattr(stock.DataLoader, "__init__", subclasses.newer_init())

    loader = pinlane.DataLoader(**torch_arguments(stock.DataLoader(range(2), None)))
    assert (list(loader), loader.stats().batches) == ([0, 1], 2)

    loader = pinlane.DataLoader(**torch_arguments(stock.DataLoader(range(2), None, novelty="on")))
    with pytest.warns(RuntimeWarning, match="novelty='on'"):
        assert (list(loader), loader.stats().batches) == ([0, 1], 0)


def test_ranks_that_share_a_samplers_generator_draw_one_seed():
    def order(rank, shared):
        torch.manual_seed(rank)
        generator = torch.Generator().manual_seed(7) if shared else None
        sampler = stock.RandomSampler(range(30), generator=generator)
        return list(pinlane.DataLoader(Table(30, int), None, sampler=sampler, num_workers="auto"))

    assert order(0, shared=True) == order(1, shared=True)
    assert order(0, shared=False) != order(1, shared=False)
