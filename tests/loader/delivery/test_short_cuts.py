"""Work that delivery saves, or moves off the trainer's thread, and that no batch would show."""

import threading
import time

import pinlane
from pinlane.loader.delivery import unpacking
from pinlane.testing import Sim
from tests.loader.datasets import Table, filled
from tests.memory.fakes import using


def test_a_layout_is_sent_only_when_it_changes(monkeypatch):
    region, sizes = unpacking.SlotRegion, []

    def counted(packed):
        made = region(packed)
        sizes.append(made.nbytes)
        return made

    monkeypatch.setattr(unpacking, "SlotRegion", counted)
    loader = pinlane.DataLoader(Table(12, lambda i: filled(i, 1 + i // 6)), num_workers=1)
    assert [batch[0].tolist() for batch in loader] == [[i] * (1 + i // 6) for i in range(12)]
    assert sizes == [4, 8]


def test_large_batches_that_cannot_be_lent_are_copied_on_another_thread(monkeypatch):
    class NoFences(Sim):
        record_fence = None

    copy_out, threads, firsts = unpacking.copy_out, set(), []

    def watched(*arguments):
        threads.add(threading.get_ident())
        copy_out(*arguments)

    monkeypatch.setattr(unpacking, "copy_out", watched)
    dataset = Table(500, lambda i: filled(i, 100_000))
    with using(NoFences), pinlane.DataLoader(dataset, num_workers=1, pin_memory=True) as loader:
        for batch in loader:
            firsts.append(int(batch[0, 0]))
            if len(firsts) > 4 and threads != {threading.get_ident()}:
                break
            time.sleep(0.01)  # lets the worker get ahead
    assert threads - {threading.get_ident()}
    assert firsts == list(range(len(firsts)))
