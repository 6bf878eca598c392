"""A `collate_fn` gives what it gives under torch's loader, although it writes to the slot."""

import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import pinlane
from pinlane.pinning import pin
from tests.loader.datasets import Table, compare, filled
from tests.support import assert_same, locks_much

pytestmark = pytest.mark.usefixtures("host")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone in torch 2.16")
needs_cpu_build = pytest.mark.skipif(
    torch.version.cuda is not None, reason="a CUDA build may refuse autograd in a forked worker"
)


def test_default_collate_in_worker_init_fn():
    compare(range(2), worker_init_fn=lambda _: default_collate([filled(0), filled(1)]))


def test_what_a_dataset_collates_takes_no_room_in_the_slot():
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


def is_in_a_slot(tensor):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:pinlane" in line]
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in spans)


JOINS = {
    "stack": torch.stack,
    "stack along the last axis": lambda rows: torch.stack(rows, -1),
    "cat": torch.cat,
    "pad right": lambda rows: pad_sequence([rows[0][:-7], *rows[1:]], True, 3),
    "pad left": lambda rows: pad_sequence([rows[0][:-7], *rows[1:]], True, 3, "left"),
    "default_collate": default_collate,
    "empty": lambda rows: pinlane.empty(100_000, torch.int32).fill_(rows[0][0]),
}


@pytest.mark.parametrize("join", JOINS)
def test_large_joins_are_made_in_the_slot(join):
    def collate(samples):
        batch = JOINS[join](samples)
        return batch, is_in_a_slot(batch)

    dataset = Table(16, filled)
    batches, in_slot = zip(
        *pinlane.DataLoader(dataset, 4, num_workers=1, collate_fn=collate), strict=True
    )
    assert all(in_slot[1:])  # the first batch shows whether it is worth it
    assert_same(list(batches), list(stock.DataLoader(dataset, 4, collate_fn=JOINS[join])))


def doubled(x):
    return torch.cat([x, x])


def traced(x):
    with warnings.catch_warnings(action="ignore"):
        function = torch.jit.trace(doubled, x, check_trace=False)
    return function(x + 1), function(x + 2), "aten::cat" in str(function.graph)


def padded(x):
    return pad_sequence([x, x[1:]], True)


def traced_padding(x):
    with warnings.catch_warnings(action="ignore"):
        function = torch.jit.trace(padded, x, check_trace=False)
    return function(x + 1), function(x + 2), [node.kind() for node in function.graph.nodes()]


def in_inference_mode(x):
    with torch.inference_mode():
        joined = doubled(x), padded(x)
    return [each.clone() for each in joined], [each.is_inference() for each in joined]


def with_gradients(x):
    (doubled(x.requires_grad_()).square().sum() + padded(x).sum()).backward()
    return x.grad


def with_lazy_signs(x):
    z = torch.complex(x, x + 1).conj()
    return doubled(z), padded(z), doubled(z.imag)


def moved_to_shared_memory(x):
    y = doubled(x).share_memory_()
    return y, y.is_shared()


def as_graph(x):
    graph = make_fx(lambda t: pad_sequence([doubled(t), t], True))(x)
    return graph(x + 1), graph(x + 2), graph.code


def with_tangents(x):
    with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x + 1)
        joined = doubled(dual), pad_sequence([dual, dual[1:]], True)
        return [tuple(forward_ad.unpack_dual(each)) for each in joined]


def through_a_transformer(x):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 8, batch_first=True).eval()
    with torch.no_grad():
        return doubled(x), layer(x[:, :640].reshape(4, 10, 64))


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.cat([x, x.bfloat16()]), doubled(x)


def looked_at(x):
    y = doubled(x)
    return y, y._version, y._base is None, torch.overrides.has_torch_function_unary(y)


def channels_last(x):
    joined = torch.cat([x.reshape(4, 100, 300, 1).permute(0, 3, 1, 2)] * 2, 1)
    return joined, joined.stride()


def differentiated(x):
    return torch.func.grad(lambda t: pad_sequence([doubled(t), t], True).square().sum())(x)


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(traced, marks=needs_torchscript),
        pytest.param(traced_padding, marks=needs_torchscript),
        in_inference_mode,
        pytest.param(with_gradients, marks=needs_cpu_build),
        with_lazy_signs,
        moved_to_shared_memory,
        as_graph,
        with_tangents,
        through_a_transformer,
        under_autocast,
        looked_at,
        channels_last,
        pytest.param(differentiated, marks=needs_cpu_build),
    ],
)
def test_redirected_joins_change_nothing_that_a_program_can_see(program):
    def run(kind):
        torch.manual_seed(0)
        dataset = Table(12, lambda i: torch.rand(30_000))
        return list(kind(dataset, 4, num_workers=1, collate_fn=lambda s: program(torch.stack(s))))

    assert_same(run(pinlane.DataLoader), run(stock.DataLoader))


@pytest.mark.parametrize("join", ["cat", "default_collate", "empty"])
def test_a_child_of_the_collate_fn_cannot_change_the_batch(join):
    def collate(samples):
        before, (may_go, go) = JOINS[join](samples), os.pipe()
        if not (child := os.fork()):
            os.read(may_go, 1)
            inherited = int(before.max())
            before.fill_(-1)
            JOINS[join](samples).fill_(-2)
            os._exit(inherited)
        after = JOINS[join](samples)
        os.write(go, b"!")
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == before.max()
        return before, after

    ours = pinlane.DataLoader(Table(12, filled), 4, num_workers=1, collate_fn=collate)
    theirs = stock.DataLoader(Table(12, filled), 4, collate_fn=JOINS[join])
    assert_same(list(ours), [(batch, batch) for batch in theirs])


def test_join_of_the_wrong_shapes_fails_in_torchs_words():
    def collate(samples):
        return torch.cat([row.reshape(-1, 1 + int(row[0] == 9)) for row in samples])

    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        list(pinlane.DataLoader(Table(12, filled), 4, num_workers=1, collate_fn=collate))


def test_a_loop_of_joins_does_not_fill_the_slot():
    def collate(samples):
        batch, placed = torch.stack(samples), 0
        for _ in range(50):
            batch = torch.cat([batch[1:], batch[:1]])
            placed += is_in_a_slot(batch)
        return batch, placed

    loader = pinlane.DataLoader(Table(12, filled), 4, num_workers=1, collate_fn=collate)
    assert max(placed for _, placed in loader) <= 3


@pytest.mark.parametrize(
    "make",
    [
        lambda samples: pinlane.empty((4, 20_000), torch.int32),
        lambda samples: torch.from_numpy(pinlane.empty((4, 20_000), np.int32)),
        default_collate,
        torch.stack,
    ],
)
@pytest.mark.parametrize("first", [0, 8])
def test_collate_fn_that_reuses_its_buffer(make, first):
    kept = []

    def collate(samples):
        if samples[0][0] < first:
            return torch.stack(samples)
        if not kept:
            kept.append(make(samples))
        return torch.stack(samples, out=kept[0])

    loader = pinlane.DataLoader(
        Table(24, filled), 4, num_workers=1, collate_fn=collate, prefetch_factor=6
    )
    batches = iter(loader)
    time.sleep(0.2)  # lets the worker overwrite its buffer before the trainer looks
    assert torch.cat(list(batches))[:, -1].tolist() == list(range(24))


def test_what_a_collate_fn_keeps_is_not_changed_by_later_batches_or_the_trainer():
    kept = []

    def collate(samples):
        kept.append(default_collate(samples))
        return kept[-1], [int(batch[0, -1]) for batch in kept]

    for n, (batch, seen) in enumerate(
        pinlane.DataLoader(Table(12, filled), num_workers=1, collate_fn=collate)
    ):
        assert seen == list(range(n + 1))
        batch.fill_(-1)


def test_without_workers_plain_tensors_take_the_short_cut(monkeypatch):
    def collate(samples):
        one_channel = torch.stack(samples).reshape(2, 100, 200, 1).permute(0, 3, 1, 2)
        return {"tied": [one_channel] * 2, "small": (samples[0][0].bfloat16(), ["name"])}

    monkeypatch.setattr(pin, "pinned_leaves", None)
    loader = pinlane.DataLoader(Table(8, filled), 2, collate_fn=collate, pin_memory=True)
    ours, theirs = list(loader), list(stock.DataLoader(Table(8, filled), 2, collate_fn=collate))
    assert_same(ours, theirs)
    assert pinlane.is_pinned(ours)
    assert ours[0]["tied"][0].data_ptr() != ours[0]["tied"][1].data_ptr()
    assert ours[0]["tied"][0].stride() == theirs[0]["tied"][0].stride()
    assert loader.stats().bytes == 4 * (2 * 160_000 + 2)


def test_without_workers_views_come_apart_and_pinned_tensors_are_not_copied():
    def load(*batch):
        return next(iter(pinlane.DataLoader([0], collate_fn=lambda _: batch, pin_memory=True)))

    whole, pinned = torch.arange(100), pinlane.empty(100, torch.int64)
    first, second = load(whole[:60], whole[40:])
    first[40] = -1
    assert (second[0], whole[40]) == (40, 40)
    assert load(whole, pinned)[1] is pinned


def test_without_workers_a_batch_over_the_limit_stays_unpinned():
    pinlane.set_memory_limit("100KiB")
    with pytest.warns(RuntimeWarning, match="not pinned"):
        compare(Table(8, filled), batch_size=2, num_workers=0, collate_fn=torch.stack)
