"""TensorDict and PyTorch Geometric batches keep their types and values, and are pinned."""

import pytest
import torch

import pinlane
from pinlane.system import torch_private
from tests.support import assert_same

pytestmark = [
    pytest.mark.full,
    pytest.mark.usefixtures("host"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning"),
]

SAMPLES = 12
ROUTES = ["pin_memory", "no workers", "workers"]


def batches(route, dataset, collate_fn):
    """Pairs of ours and stock's."""
    theirs = list(torch.utils.data.DataLoader(dataset, 4, collate_fn=collate_fn))
    if route == "pin_memory":
        ours = [pinlane.pin_memory(batch) for batch in theirs]
    else:
        workers = 2 if route == "workers" else 0
        options = {"num_workers": workers, "collate_fn": collate_fn, "pin_memory": True}
        with pinlane.DataLoader(dataset, 4, **options) as loader:
            ours = list(loader)
            assert loader.stats().batches == len(theirs)
    for one, other in zip(ours, theirs, strict=True):
        assert type(one) is type(other)
        assert pinlane.is_pinned(one)
        assert not pinlane.is_pinned(other)
    return list(zip(ours, theirs, strict=True))


def check_tensors(ours, theirs):
    assert_same(ours, theirs)
    tensors = [value for value in ours.values() if isinstance(value, torch.Tensor)]
    assert tensors
    assert all(map(pinlane.is_pinned, tensors))


def tensordict_table():
    from tensordict import TensorDict

    contents = {"id": torch.arange(SAMPLES), "seen": {"image": torch.rand(SAMPLES, 3, 64, 64)}}
    return TensorDict(contents, [SAMPLES], names=["row"])


def as_it_is(batch):
    return batch


def stack(samples):
    return torch.stack(list(samples))


def lazy_stack(samples):
    import tensordict

    return tensordict.lazy_stack([sample.clone() for sample in samples])


def locked(batch):
    return batch.clone().lock_()


def consolidated(batch):
    return batch.consolidate()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("collate_fn", [as_it_is, stack, lazy_stack, locked, consolidated])
def test_tensordict(collate_fn, route):
    pairs = batches(route, tensordict_table(), collate_fn)
    for ours, theirs in pairs:
        for name in ("batch_size", "names", "device"):
            assert getattr(ours, name) == getattr(theirs, name)
        if collate_fn is not consolidated:  # TensorDict's own pickling unlocks those
            assert ours.is_locked == theirs.is_locked
        for row in range(4):
            check_tensors(*(dict(batch[row].items(True, True)) for batch in (ours, theirs)))
    assert torch.cat([ours["id"] for ours, _ in pairs]).tolist() == list(range(SAMPLES))


@pytest.mark.parametrize("route", ROUTES)
def test_tensorclass(route):
    from tests.integrations.programs.tensor_class import Step

    table = Step(torch.arange(SAMPLES), torch.rand(SAMPLES, 5), "walk", batch_size=[SAMPLES])
    pairs = batches(route, table, as_it_is)
    for ours, theirs in pairs:
        check_tensors(ours.to_dict(), theirs.to_dict())
    assert torch.cat([ours.id for ours, _ in pairs]).tolist() == list(range(SAMPLES))


def graph(index):
    from torch_geometric.data import Data

    nodes = 3 + 40 * index
    edges = torch.randint(nodes, (2, 2 * nodes))
    return Data(torch.rand(nodes, 16), edges, y=torch.tensor([index]), name=f"graph {index}")


def graph_with_edge_index(index):
    from torch_geometric import EdgeIndex

    data = graph(index)
    data.edge_index = EdgeIndex(data.edge_index, sparse_size=(data.num_nodes,) * 2)
    return data


def mixed_graph(index):
    from torch_geometric.data import HeteroData

    data = HeteroData(y=torch.tensor([index]))
    data["user"].x, data["item"].x = torch.rand(2 + index, 4), torch.rand(3, 8)
    data["user", "buys", "item"].edge_index = torch.randint(2, (2, 5 + index))
    return data


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", [graph, graph_with_edge_index, mixed_graph])
def test_geometric(make, route):
    from torch_geometric.data import Batch

    pairs = batches(route, [make(index) for index in range(SAMPLES)], Batch.from_data_list)
    for ours, theirs in pairs:
        for one, other in zip(ours.stores, theirs.stores, strict=True):
            check_tensors(one.to_dict(), other.to_dict())
            assert one._parent() is ours
        assert ours.num_graphs == 4
        for one, other in zip(ours.to_data_list(), theirs.to_data_list(), strict=True):
            assert_same(one.to_dict(), other.to_dict())
    assert torch.cat([ours.y for ours, _ in pairs]).tolist() == list(range(SAMPLES))


@pytest.mark.parametrize("workers", [0, 1])
def test_importing_tensordict_leaves_plain_samples_on_the_fast_path(workers, monkeypatch):
    table = tensordict_table()
    mixed = [{"row": table[row], "id": row} for row in range(4)]
    (ours,) = pinlane.DataLoader(mixed, 4, num_workers=workers, pin_memory=True)
    (theirs,) = torch.utils.data.DataLoader(mixed, 4)
    assert type(ours["row"]) is type(theirs["row"])
    check_tensors(*(dict(batch["row"].items(True, True)) for batch in (ours, theirs)))
    monkeypatch.setattr(torch_private.collate_module, "collate", None)
    plain = [(torch.full((3,), row), row) for row in range(4)]
    ((_, rows),) = pinlane.DataLoader(plain, 4, num_workers=workers, pin_memory=True)
    assert rows.tolist() == [0, 1, 2, 3]
