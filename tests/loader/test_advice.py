"""What the advice says for given figures. `benchmarks/advice.py` measures that it helps."""

import dataclasses
import functools
import re
import types

import pytest

from pinlane import DataLoader
from pinlane.loader.advice import Circumstances, advise
from pinlane.loader.contents.savings import find_savings
from pinlane.loader.dataloader import extra_options
from pinlane.loader.options import Options
from pinlane.system import limits
from tests.cache.support import Photos, load_array
from tests.loader.datasets import Stream, Table


def advice(fetch, on_core, *, dataset=range(4), cores=8, epochs=1, first_wait=0.0, **more):
    """For 100 batches, 9 s of waiting and 1 s of training. `more` are stats or loader options."""
    queued = more.pop("queued", 0.0)
    totals = {"batches": 100, "wait_seconds": 9.0, "train_seconds": 1.0, "collate_seconds": 0.0}
    totals |= {"cache_hits": 0, "cache_misses": 0, "cache_bytes": 0}
    totals = {name: more.pop(name, default) for name, default in totals.items()}
    loader = DataLoader(dataset, **{"num_workers": 2} | more)
    stats = dataclasses.replace(
        loader.stats(), fetch_seconds=fetch, fetch_cpu_seconds=on_core, **totals
    )
    options = Options.read(loader, extra_options(loader))
    savings = find_savings(dataset, None)
    known = Circumstances(options, loader.num_workers, cores, epochs, first_wait, queued, savings)
    return advise(stats, known)


SHORT_EPOCHS = {"epochs": 25, "first_wait": 5.0, "persistent_workers": True}


@pytest.mark.parametrize(
    ("fetch", "on_core", "more", "expected"),
    [
        (20, 19, {}, "raise num_workers from 2 to 8, which changes the random draws."),
        (20, 19, {"seed": 0}, "raise num_workers from 2 to 8."),
        (9, 9, {"num_workers": 0}, "raise num_workers from 0 to 8"),
        (80, 19, {"num_workers": 8, "cores": 2}, "every core in use"),
        (20, 5, {"queued": 14}, "every core in use"),
        (20, 1, {}, "pass concurrency=12, which changes the random draws."),
        (20, 1, {"seed": 0}, "sample_seed()"),
        (80, 1, {"concurrency": 4}, "pass concurrency=48."),
        (20, 1, {"dataset": Stream(4)}, "shard the dataset by worker and raise num_workers from"),
        (2, 0, {"collate_seconds": 18}, "speed up collate_fn"),
        (1, 0, {"batches": 10**5}, "larger batches"),
        (1, 1, {}, "sampler is slow"),
        (0, 0, {"wait_seconds": 0.01}, "keeps up"),
        (20, 1, {"batches": 7}, "Too few batches"),
        # In the rest, the workers have time to spare.
        (12, 0.8, {}, "93% waiting, not computing: pass concurrency=12"),
        (12, 0.8, SHORT_EPOCHS, "pass concurrency=12"),
        (12, 12, {}, 'pass seed="auto", which changes the random draws.'),
        (12, 12, SHORT_EPOCHS, "pass prefetch_next_epoch=True and seed=0, which changes the order"),
        (12, 12, SHORT_EPOCHS | {"seed": "auto"}, "pass prefetch_next_epoch=True and seed=0"),
        (12, 12, SHORT_EPOCHS | {"seed": 1}, "pass prefetch_next_epoch=True."),
        (12, 12, SHORT_EPOCHS | {"seed": 1, "prefetch_next_epoch": True}, "only longer epochs"),
        (12, 12, {"seed": 0}, "raise prefetch_factor to 4."),
        (2, 2, {"first_wait": 8.0}, "measure a longer run"),
        (2, 2, {"first_wait": 8.0, "epochs": 9}, "persistent_workers=True, which changes the"),
    ],
)
def test_it_names_what_gains_most_and_says_what_that_changes(fetch, on_core, more, expected):
    assert expected in advice(fetch, on_core, **more)


class Volumes(list):
    def __getitem__(self, index):
        return load_array(super().__getitem__(index))


def test_busy_cores_get_the_cache_only_if_the_dataset_could_use_it(monkeypatch):
    monkeypatch.setattr(limits, "host_memory", lambda: (17 * 2**30, 32 * 2**30))
    busy = functools.partial(advice, 20, 19, cores=2)
    for dataset in (Photos(["a.jpg"]), Volumes(["a.npy"])):
        assert 'pass cache="8GiB"' in busy(dataset=dataset)
    assert "cache=" not in busy(dataset=Table(8, int))
    full = {"dataset": Photos([]), "cache": 2**20, "cache_bytes": 2**20, "epochs": 5}
    assert "the cache is full" in busy(cache_hits=200, cache_misses=300, **full)
    assert "make the samples cheaper" in busy(cache_hits=400, cache_misses=100, **full)


def test_the_stats_are_a_short_table_when_printed_and_in_a_notebook():
    loader = DataLoader(Table(8, int), 2, num_workers=1)
    list(loader)
    stats, shown = loader.stats(), []
    lines = str(stats).splitlines()
    assert len(lines) <= 14
    assert max(map(len, lines)) <= 100
    assert re.fullmatch(r"batches +4 \(64 B\)", lines[0])
    assert " ".join(str(stats).split()).endswith(f"advice {stats.advice}")
    stats._repr_pretty_(types.SimpleNamespace(text=shown.append), False)
    assert shown == [str(stats)]
