"""Differential tests: the same arguments and seed give what torch's loader gives."""

import copy
import itertools
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import pinlane
from tests.loader.datasets import SAMPLES, Bulk, Bundle, Stream, Table, filled, noise, seed_all
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("host")


def run(kind, make, stops=(None,), **options):
    """The batches of some epochs, and where each leaves the generators."""
    seed_all(7)
    if options.pop("seeded", False):
        options["generator"] = torch.Generator().manual_seed(3)
    loader = kind(make(), **options)
    seen = []
    for stop in stops:
        seen.append(list(itertools.islice(loader, stop)))
        seen.append((noise(), torch.rand(1, generator=options.get("generator"))))
    return seen


def compare(make, pin=True, **options):
    ours = run(pinlane.DataLoader, make, pin_memory=pin, **options)
    assert_same(ours, run(stock.DataLoader, make, **options))
    return ours[0]


def mixed(samples):
    return Bundle(stock.default_collate(samples), [noise(), len(samples)])


@st.composite
def arguments(draw):
    kind = draw(st.sampled_from([Table, Table, Bulk, Stream]))
    length, sample = draw(st.integers(1, 14)), draw(st.sampled_from(list(SAMPLES)))
    options = {
        "batch_size": draw(st.sampled_from([None, 1, 3, 4])),
        "num_workers": draw(st.integers(0, 3)),
        "seeded": draw(st.booleans()),
        "pin": draw(st.booleans()),
        "stops": draw(st.sampled_from([(None,), (None, None), (2, None)])),
    }
    if kind is not Stream:
        options["shuffle"] = draw(st.booleans())
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
        options["collate_fn"] = draw(st.sampled_from([None, None, mixed, list]))
    if options["num_workers"]:
        options["prefetch_factor"] = draw(st.integers(1, 3))
        options["persistent_workers"] = draw(st.booleans())
        if kind is Stream and options["persistent_workers"]:
            options["stops"] = (None, None)  # how far stock prefetches there depends on timing
    return lambda: kind(length, sample), options


@settings(max_examples=60)
@given(arguments())
def test_batches_and_generators_match_across_the_argument_space(case):
    make, options = case
    for batch in compare(make, **options):
        assert pinlane.is_pinned(batch) == options["pin"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"sampler": stock.WeightedRandomSampler(range(1, 11), 9), "batch_size": 2},
        {
            "sampler": stock.RandomSampler(range(10), replacement=True, num_samples=70),
            "batch_size": 8,
        },
        {"sampler": stock.DistributedSampler(range(10), 2, 1), "batch_size": 2},
        {"batch_sampler": [[0, 1, 2], [5], (9, 3), np.array([4, 4])]},
    ],
)
def test_samplers(options, workers):
    assert compare(lambda: Table(10), num_workers=workers, **options)


def test_a_new_pin_memory_does_not_reseed_persistent_workers():
    def epochs(kind):
        seed_all(0)
        loader = kind(Table(2), num_workers=1, persistent_workers=True)
        first = list(loader)
        loader.pin_memory = True
        return first, list(loader), noise()

    assert_same(epochs(pinlane.DataLoader), epochs(stock.DataLoader))


def test_tensors_of_indices():
    data = stock.TensorDataset(torch.arange(100.0))
    assert compare(
        lambda: data, sampler=torch.randperm(100).split(7), batch_size=None, num_workers=2
    )


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: IterableWrapper(range(20)).shuffle().sharding_filter(),
        lambda: SequenceWrapper(range(20)),
    ],
)
def test_datapipes(make, options):
    batches = compare(make, batch_size=3, shuffle=True, stops=(None, None), **options)
    assert sorted(torch.cat(batches).tolist()) == list(range(20))


def worker_facts(index):
    info = stock.get_worker_info()
    return index, info.id, info.num_workers, info.seed, torch.get_num_threads(), info.dataset.length


def shorten(worker):
    stock.get_worker_info().dataset.length = -worker


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_start_methods(method):
    options = {"num_workers": 2, "batch_size": 2, "worker_init_fn": shorten}
    ours = run(
        pinlane.DataLoader,
        lambda: Table(8, worker_facts),
        multiprocessing_context=method,
        **options,
    )
    assert_same(ours, run(stock.DataLoader, lambda: Table(8, worker_facts), **options))


def test_out_of_order_gives_every_batch_once_and_does_not_wait_for_a_slow_one():
    release = torch.multiprocessing.Event()

    def sample(index):
        return index if index or release.wait(20) else -1

    batches = iter(pinlane.DataLoader(Table(12, sample), num_workers=2, in_order=False))
    early = [int(next(batches)) for _ in range(6)]
    release.set()
    assert 0 not in early
    assert sorted(early + [int(batch) for batch in batches]) == list(range(12))


def waves(index):
    return torch.arange(20_000.0 + 3000 * (index % 7)) + index


@pytest.mark.parametrize(
    "join",
    [
        lambda s: pad_sequence(s, batch_first=True, padding_value=-1),
        lambda s: pad_sequence(s, batch_first=True, padding_side="left"),
        lambda s: pad_sequence(s),
        lambda s: (torch.cat(s), torch.cat([x.long() if n else x for n, x in enumerate(s)])),
        lambda s: torch.stack([x[:20_000] for x in s], dim=-1),
        lambda s: torch.stack([x[:20_000] for x in s]).double(),
        lambda s: torch.cat([x[:19_200].view(1, 80, 80, 3).permute(0, 3, 1, 2) for x in s]),
    ],
)
def test_large_joins_in_a_custom_collate_fn(join):
    options = {"batch_size": 6, "num_workers": 1, "collate_fn": join}
    ours = compare(lambda: Table(30, waves), **options)
    if isinstance(ours[-1], torch.Tensor):
        assert ours[-1].stride() == join([waves(index) for index in range(24, 30)]).stride()


def test_collate_fn_that_keeps_a_batch_and_a_trainer_that_overwrites_it():
    kept = []

    def with_first(samples):
        batch = stock.default_collate(samples)
        kept[:] = kept or [batch]
        return batch, kept[0].sum()

    for position, (batch, total) in enumerate(
        pinlane.DataLoader(Table(40, filled), 2, num_workers=1, collate_fn=with_first)
    ):
        assert (batch[0, 0], total) == (2 * position, 20_000)
        batch.zero_()


@pytest.mark.parametrize("workers", [0, 1])
def test_changes_to_torchs_collate_table_are_honoured(monkeypatch, workers):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda s, **_: torch.cat(s))
    monkeypatch.setitem(default_collate_fn_map, float, lambda s, **_: sum(s))
    assert compare(lambda: Table(4, "large"), batch_size=2, num_workers=workers)[1][2] == 5


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("items", [1, 40_000])
@pytest.mark.parametrize("framework", [torch, np])
def test_mixed_dtypes_are_promoted_as_with_no_workers(framework, items, workers):
    data = [
        framework.full((items,), v, dtype=t)
        for v, t in [(1, framework.uint8), (300, framework.int64)]
    ]
    (batch,) = pinlane.DataLoader(data, 2, num_workers=workers, pin_memory=True)
    assert_same(batch, stock.default_collate(data))


@pytest.mark.parametrize("workers", [0, 1])
def test_mixed_dtypes_that_torch_can_cast_get_its_dtype(workers):
    pairs = [(np.float32, np.float64), (np.int32, np.int64), (np.float16, np.int64)]

    def sample(index):
        arrays = [np.full(items, 7, pair[index]) for pair in pairs for items in (1, 40_000)]
        return arrays + [torch.tensor(array) for array in arrays]

    assert compare(lambda: Table(2, sample), batch_size=2, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_promotion_of_one_key_among_many_alike_touches_no_other(workers):
    data = [
        {key: torch.full((2,), key + n, dtype=torch.int32) for key in range(9)} for n in range(4)
    ]
    data[3][5] = torch.full((2,), 0.5)
    batches = pinlane.DataLoader(data, 2, num_workers=workers, pin_memory=True)
    assert_same(list(batches), list(stock.DataLoader(data, 2)))


def test_views_keep_strides_and_arrays_stay_arrays():
    def collate(_):
        base = torch.arange(40_000.0).view(200, 200)
        return base, base, base[5:, ::2], base[:1].expand(9, 200), np.arange(9)[::-1]

    (batch,) = pinlane.DataLoader([0], collate_fn=collate, num_workers=1, pin_memory=True)
    assert_same(batch, collate(None))
    assert pinlane.is_pinned(batch)
    assert [view.stride() for view in batch[2:4]] == [(200, 2), (0, 1)]


@pytest.mark.filterwarnings("ignore:Sparse .* beta state")
def test_unusual_tensors_arrive_whole_and_pinned():
    def collate(_):
        jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        return {
            "empty": torch.empty(0, 2),
            "coo": torch.eye(3).to_sparse(),
            "csr": torch.eye(3).to_sparse_csr(),
            "conjugate": torch.tensor([1j]).conj(),
            "parameter": torch.nn.Parameter(torch.ones(2)),
            "masked": np.ma.masked_array([1, 2], [True, False]),
            "objects": np.array([None, "a"]),
        }, jagged

    ((batch, jagged),) = pinlane.DataLoader([0], collate_fn=collate, num_workers=1, pin_memory=True)
    assert_same(batch, collate(None)[0])
    assert batch["parameter"].requires_grad
    assert jagged.offsets().tolist() == [0, 2, 5]
    assert pinlane.is_pinned([batch, jagged])


def test_batches_made_in_inference_mode_are_ordinary_tensors():
    with torch.inference_mode():
        batches = list(pinlane.DataLoader(Table(4, "large"), 2, num_workers=1, pin_memory=True))
    assert not any(leaf.is_inference() for batch in batches for leaf in batch)


def test_iterator_outlives_the_thread_that_made_it():
    made = []
    loader = pinlane.DataLoader(range(20), 2, num_workers=2)
    thread = threading.Thread(target=lambda: made.append(iter(loader)))
    thread.start()
    thread.join()
    assert torch.cat(list(made[0])).tolist() == list(range(20))


def test_it_is_a_generic_subclass_with_stocks_manners():
    loader = pinlane.DataLoader[int](range(5), 2, num_workers=1, persistent_workers=True)
    assert isinstance(loader, stock.DataLoader)
    assert iter(loader) is iter(loader)
    assert len(iter(loader)) == len(loader) == 3
    with pytest.raises(NotImplementedError):
        pickle.dumps(iter(loader))
    with pytest.raises(ValueError, match="should not be set after"):
        loader.batch_size = 3
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert_same(list(twin), list(loader))


def test_iterable_that_is_longer_than_it_said_warns():
    class Short(Stream):
        def __len__(self):
            return 1

    loader = pinlane.DataLoader(Short(2))
    len(loader)
    with pytest.warns(UserWarning, match="was reported to be 1"):
        list(loader)


@pytest.mark.parametrize("options", [{"fence": "none"}, {"max_worker_restarts": -1}])
def test_bad_extras_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pinlane.DataLoader([0], **options)


def test_pin_memory_device_warns_and_names_the_accelerator_where_it_is_present():
    with pytest.warns(FutureWarning, match="pin_memory_device") as seen:
        loaders = [
            pinlane.DataLoader([0], pin_memory=True, pin_memory_device=n) for n in ("sim", "tpu")
        ]
    assert seen[0].filename == __file__
    (batch,) = loaders[0]
    assert not pinlane.is_pinned(batch)
    with pinlane.use_accelerator("sim"):
        assert pinlane.is_pinned(batch)
    with pytest.warns(UserWarning, match="Pinning for host"):
        assert pinlane.is_pinned(list(loaders[1]))
