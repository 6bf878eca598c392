"""Real libraries that make their own loaders, under `install()` and `pinlane run`."""

import re

import pytest
import torch

import pinlane
from tests.integrations.compare import assert_driven_alike, losses_under_both
from tests.integrations.launch import flat, launch
from tests.integrations.programs.common import SAMPLES
from tests.support import ROOT

pytestmark = [
    pytest.mark.full,
    pytest.mark.usefixtures("host"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning"),
]


def test_a_transformers_script_has_the_same_losses(tmp_path):
    script = ROOT / "tests/integrations/programs/plain_transformers.py"
    theirs, ours, table = losses_under_both(script, tmp_path)
    assert ours == theirs
    assert len(set(ours)) == 8
    assert re.search(r"plain_transformers.py:\d+ via accelerate +18 ", table), table


@pytest.fixture(scope="module")
def ranks():
    reports = launch("with_install", ranks=2)
    assert len(reports) == 2
    return reports


@pytest.mark.parametrize("name", ["accelerate", "accelerate, dispatching", "fabric", "lightning"])
def test_two_ranks_get_the_same_batches_and_with_a_drawn_seed_each_sample_once(ranks, name):
    runs = [rank[name] for rank in ranks]
    assert [run["ours"] for run in runs] == [run["torch's"] for run in runs]
    assert [run["batches"] for run in runs] == ([16, 0] if "dispatching" in name else [8, 8])
    for epoch in range(2):
        seen = flat(batch[0] for run in runs for batch in run["auto"][epoch])
        assert sorted(seen) == list(range(SAMPLES))


def graph(nodes):
    from torch_geometric.data import Data

    return Data(torch.rand(nodes, 4), torch.randint(nodes, (2, 3 * nodes)))


def node_sampler():
    """PyG's own samplers need compiled packages. This one adds two random nodes to the seeds."""
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    class Random(BaseSampler):
        sample_from_edges = None

        def sample_from_nodes(self, index, **_):
            nodes, edges = torch.cat([index.node, torch.randint(12, (2,))]), torch.tensor([0, 1])
            return SamplerOutput(nodes, edges, edges, edges, metadata=(index.input_id, index.time))

    return Random()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["DataLoader", "RandomNodeLoader", "NodeLoader"])
def test_pyg(kind, workers):
    from torch_geometric import loader

    options = {"shuffle": True, "num_workers": workers, "persistent_workers": bool(workers)}
    make = {
        "DataLoader": lambda: loader.DataLoader([graph(3 + n) for n in range(9)], 4, **options),
        "RandomNodeLoader": lambda: loader.RandomNodeLoader(graph(12), 3, **options),
        "NodeLoader": lambda: loader.NodeLoader(
            graph(12), node_sampler(), batch_size=4, filter_per_worker=False, **options
        ),
    }
    assert_driven_alike(make[kind], lambda batch: batch.to_dict())


def test_pygs_node_loader_over_our_class_has_a_second_epoch():
    from torch_geometric.loader import NodeLoader

    class Ours(NodeLoader, pinlane.DataLoader): ...

    options = {"num_workers": 1, "persistent_workers": True, "filter_per_worker": False}
    with Ours(graph(12), node_sampler(), batch_size=6, **options) as loader:
        assert [batch.batch_size for _ in range(2) for batch in loader] == [6] * 4
        assert loader.stats().batches == 4


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 1])
def test_torchdatas_loader_stays_with_torch(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(3), num_workers=workers)
    with pinlane.install(), pytest.warns(RuntimeWarning, match="makes its own iterator"):
        assert [batch.item() for batch in loader] == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_adopt_leaves_torchdatas_loader_its_position():
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, loader = StatefulDataLoader(range(3)), StatefulDataLoader(range(3))
    next(iter(first))
    loader.load_state_dict(first.state_dict())
    loader.state_dict()  # this makes its iterator, as Accelerate's `prepare` does
    with pytest.raises(ValueError, match="makes its own iterator"):
        pinlane.adopt(loader, concurrency=2)
    with pinlane.install():  # whose end takes the hooks away again
        with pytest.warns(RuntimeWarning, match="makes its own iterator"):
            pinlane.adopt(loader)
        assert [batch.item() for batch in loader] == [1, 2]
        del loader
