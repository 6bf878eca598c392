"""Differential tests of what a loop can see beyond values: aliases, identity and edits in place."""

import collections
import copy
import functools
import types
import weakref

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pinlane
from pinlane.arrays import tensors
from tests.backends.rigs import under
from tests.loader import like_pinned
from tests.loader.datasets import Table, filled
from tests.loader.like_pinned import CONTAINERS, NEW, STORED, Plain, Record, observe
from tests.support import assert_same

RECIPES = like_pinned.recipes([*NEW, *STORED], list(CONTAINERS))
# torch's workers move a tensor to shared memory, which frees the bytes under its `numpy()`.
FOR_WORKERS = like_pinned.recipes([n for n in (*NEW, *STORED) if n != "array"], list(CONTAINERS))
# A batch's own method is called only if torch has a device, so what else it does is not matched.
FOR_HOST = like_pinned.recipes([*NEW, *STORED], [n for n in CONTAINERS if n != "pins itself"])
COLUMNS = st.sampled_from([6, 6, 20_000])  # the larger batches are lent in their slots
pinned = functools.partial(pinlane.DataLoader, pin_memory=True)


def compare(reference, recipe, columns, workers, pin=True):
    ours = observe(pinlane.DataLoader, recipe, columns, num_workers=workers, pin_memory=pin)
    assert ours == observe(reference, recipe, columns, num_workers=workers)


@settings(max_examples=120)
@given(FOR_HOST, COLUMNS)
@example(("plain", "whole", ("pins itself", "whole", "whole")), 6)
@example(("pins itself", ("twice", ("named", "head", "tail"), "row"), "record"), 6)
@example(("dict", "whole", "whole"), 6)
@example(("list", ("plain", "head", "tail"), "whole"), 6)
@example(("plain", "array", "row"), 6)
@example(("plain", "tensor of stored array", "record"), 6)
@example(("pins itself", "stored row", "stored row"), 6)
def test_pinning_without_workers_shares_and_keeps_what_torch_does(recipe, columns):
    with pinlane.use_accelerator("host"):
        compare(like_pinned.pinned_by_copies, recipe, columns, 0)


@settings(max_examples=10)
@given(FOR_WORKERS, COLUMNS, st.booleans())
@example(("twice", "head", "tail"), 20_000, True)
@example(("twice", "head", "tail"), 20_000, False)
@example(("list", ("plain", "head", "tail"), ("pins itself", "whole", "whole")), 6, True)
@example(("dict", "shared row", ("plain", "shared row", "stored row")), 6, True)
@example(("dict", "shared row", "shared row"), 6, False)
def test_batches_from_workers_share_what_torchs_do(recipe, columns, pin):
    with pinlane.use_accelerator("host"):
        compare(like_pinned.pinned_by_copies if pin else stock.DataLoader, recipe, columns, 1, pin)


@under("torch")
def test_against_torchs_loader_with_real_pinning(rig):
    reference = functools.partial(stock.DataLoader, pin_memory=True)
    for workers, recipes, examples in ((0, RECIPES, 200), (1, FOR_WORKERS, 15)):

        @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
        @given(st.just(workers), recipes, COLUMNS)
        def check(workers, recipe, columns):
            compare(reference, recipe, columns, workers)

        check()


class Tagged(torch.Tensor):
    pass


def unusual_pairs(_):
    tagged = torch.ones(4).as_subclass(Tagged)
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    return [(one, one) for one in (tagged, jagged, torch.eye(2).to_sparse())]


@pytest.mark.parametrize("workers", [0, 1])
def test_aliases_that_are_no_plain_tensors_come_apart(host, workers):
    (batch,) = pinned([0], collate_fn=unusual_pairs, num_workers=workers)
    assert pinlane.is_pinned(batch)
    for (first, second), (original, _) in zip(batch, unusual_pairs(None), strict=True):
        assert type(first) is type(second) is type(original)
        assert first.shape == second.shape
        (first if first.layout is torch.strided else first.values()).zero_()
        assert (first.sum(), second.sum()) == (0, original.sum())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("way", ["cpu", "install", "no memory"])
@pytest.mark.filterwarnings("ignore:The DataLoader goes on with batches that are not pinned")
def test_aliases_come_apart_on_every_route(host, workers, way):
    def collate(samples):
        ids = torch.stack(samples)
        return ids, ids, ids[:, 1:]

    options = {"collate_fn": collate, "num_workers": workers}
    if way == "install":
        with pinlane.install():
            (batch,) = stock.DataLoader([filled(1)], pin_memory=True, **options)
    else:
        pinlane.set_memory_limit("4KiB" if way == "no memory" else None)
        options |= {"device": "cpu"} if way == "cpu" else {"pin_memory": True}
        (batch,) = pinlane.DataLoader([filled(1)], **options)
    assert [int(tensor.add_(1).max()) for tensor in batch] == [2, 2, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_aliases_come_apart_on_a_device(sim, workers):
    def collate(samples):
        ids = torch.stack(samples)
        return ids, ids, ids[0, 1:], Plain(ids, None), like_pinned.PinsItself(ids, ids)

    (batch,) = pinlane.DataLoader(
        [filled(1)], collate_fn=collate, num_workers=workers, device="sim"
    )
    arrays = [*batch[:3], batch[3].first, batch[4].first, batch[4].second]
    for number, array in enumerate(arrays):
        pinlane.to_device(torch.full(array.shape, number, dtype=torch.int32), out=array)
    assert [set(array.numpy().ravel()) for array in arrays] == [{n} for n in range(6)]


class WithoutUpdate(collections.OrderedDict):
    def update(self, *_):
        raise NotImplementedError


@pytest.mark.parametrize("workers", [0, 1])
def test_aliases_come_apart_in_a_repeated_object_and_a_mapping_without_update(host, workers):
    def collate(_):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
        return packed, packed, WithoutUpdate(first=packed.data, second=packed.data)

    ((first, second, mapping),) = pinned([0], collate_fn=collate, num_workers=workers)
    assert type(mapping) is WithoutUpdate
    parts = [first.data, second.data, *mapping.values()]
    assert [int(part.add_(1).max()) for part in parts] == [2] * 4


def test_a_batch_without_aliases_is_not_copied_again_in_the_worker(host):
    def collate(samples):
        return {"ids": stock.default_collate(samples)}

    loader = pinned(Table(8, filled), 8, collate_fn=collate, num_workers=1)
    (batch,) = loader
    assert pinlane.memory_stats().reserved_bytes < 2 * batch["ids"].nbytes


class Referring(stock.Dataset):
    def __init__(self):
        self.table = torch.zeros(4, 1 << 16)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return types.SimpleNamespace(dataset=self, values=torch.full((2,), index))


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("option", [{"pin_memory": True}, {"device": "sim"}])
def test_new_samples_are_pinned_but_not_the_dataset_that_they_refer_to(sim, option, concurrency):
    dataset = Referring()
    loader = pinlane.DataLoader(dataset, 2, collate_fn=list, concurrency=concurrency, **option)
    for sample in [sample for batch in loader for sample in batch]:
        assert concurrency > 1 or sample.dataset is dataset  # a thread has its own copy
        assert type(sample.dataset.table) is torch.Tensor
        assert not pinlane.is_pinned(sample.dataset.table)
        if "device" in option:
            assert not isinstance(sample.values, torch.Tensor)
        else:
            assert pinlane.is_pinned(sample.values)


def test_a_new_batch_object_is_pinned_and_its_records_stay(host):
    records = [Record(index) for index in range(4)]

    def collate(samples):
        values = torch.stack([sample.values for sample in samples])
        return Plain({"values": values, "tail": values[1:], "array": np.ones(3)}, samples)

    (batch,) = pinned(records, 4, collate_fn=collate)
    assert pinlane.is_pinned(batch.first)
    assert batch.second == records


class Yielding(stock.IterableDataset):
    def __iter__(self):
        for index in range(4):
            record = Record(index)
            yield record


def test_a_device_gets_new_objects_and_leaves_the_datasets_beside_other_arrays(sim):
    def load(dataset, collate):
        return next(iter(pinlane.DataLoader(dataset, 2, collate_fn=collate, device="sim")))

    def with_ones(samples):
        return torch.ones(2), samples

    records = [Record(index) for index in range(2)]
    assert load(records, with_ones)[1] == records
    for moved in (load(records, list), load(Yielding(), with_ones)[1]):
        assert [record.values.numpy().tolist() for record in moved] == [[0] * 3, [1] * 3]
        assert not any(isinstance(record.values, torch.Tensor) for record in moved)


def test_the_loader_keeps_no_part_of_a_batch(host):
    batches = iter(pinned([0, 1], collate_fn=lambda _: (torch.ones(2), Plain(torch.ones(2), 0))))
    tensor, plain = next(batches)
    references = list(map(weakref.ref, (tensor, plain, plain.first)))
    del tensor, plain
    assert [reference() for reference in references] == [None] * 3


class Counting(stock.Dataset):
    def __init__(self):
        self.counts = torch.zeros(3, 2).share_memory_()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return Plain(self.counts[index], torch.ones(1).share_memory_())


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.full)])
def test_a_write_to_a_shared_tensor_reaches_the_dataset_after_the_workers_have_ended(host, method):
    dataset = Counting()
    for sample in list(pinned(dataset, None, num_workers=1, multiprocessing_context=method)):
        sample.first += sample.second
    assert dataset.counts.tolist() == [[1, 1]] * 3


VIEWS = [
    lambda table: table[:, 5],
    lambda table: table[::40, 100:130],
    lambda table: table[::40].T,
    lambda table: table.view(600, 20, 30)[::50, :2],
    lambda table: table[:, :3].unfold(1, 2, 1),
]


@pytest.mark.parametrize("pin", [False, True])
def test_a_view_of_a_large_table_keeps_gaps_but_travels_without_most_of_them(host, pin):
    table = torch.arange(600 * 600).reshape(600, 600)
    dataset = Table(len(VIEWS), lambda index: VIEWS[index](table))
    loader = pinlane.DataLoader(dataset, None, num_workers=1, pin_memory=pin)
    for ours, view in zip(loader, VIEWS, strict=True):
        assert_same(ours, view(table))
        assert not ours.is_contiguous()
        for axis in range(ours.ndim - 1):
            copies = [
                each.flatten(axis, axis + 1).data_ptr() != each.data_ptr()
                for each in (ours, view(table))
            ]
            assert copies[0] == copies[1]
        assert view is VIEWS[-1] or tensors.extent(ours).nbytes <= 2 * ours.nbytes


def test_overlapping_views_of_a_large_table_stay_tied_without_pinning(host):
    table = torch.zeros(600, 600)
    ((column, corner),) = pinlane.DataLoader([(table[:, 5], table[::2, 4:6])], None, num_workers=1)
    column += 1
    assert corner.sum() == 300


def test_containers_of_the_dataset_are_made_anew_as_torch_does(host):
    dataset = [[{"name": "a"}, collections.OrderedDict(b=[1]), range(2), bytearray(b"c")]]
    before = copy.deepcopy(dataset)
    (batch,) = pinned(dataset, collate_fn=lambda samples: samples[0])
    assert batch == next(like_pinned.pinned_by_copies(dataset, collate_fn=lambda s: s[0]))
    batch[1]["b"].clear()
    for part in batch:
        part.clear()
    assert dataset == before
