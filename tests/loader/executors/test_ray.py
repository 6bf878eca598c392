"""What needs no cluster. The rest is in on_ray.py, which runs where Ray can reach nothing."""

import functools
import importlib
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import pinlane
from benchmarks.ray.isolation import ISOLATED
from pinlane.cli.main import main
from pinlane.loader.dataloader import extra_options
from pinlane.loader.options import Options
from pinlane.loader.scheduling.window import AdaptiveWindow
from pinlane.loader.worker import pickler, shared_memory, shipping
from pinlane.loader.worker.maker import WorkerJob
from pinlane.loader.worker.shipping import dump_job, load_job, path_of
from tests.support import ROOT


@pytest.mark.full
@pytest.mark.timeout(3000)
def test_on_a_cluster():
    tests = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_ray.py")]
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run([*ISOLATED, *tests], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worker_method": "dask"}, "must be 'multiprocessing' or 'ray'"),
        ({"ray_options": {}}, "needs worker_method='ray'"),
        *(
            pytest.param(
                {"worker_method": "ray", "ray_options": given}, text, marks=pytest.mark.full
            )
            for given, text in [(2, "must be a dict"), ({"max_restarts": 1}, "max_worker_restarts")]
        ),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pinlane.DataLoader(range(4), num_workers=1, **options)


def test_the_command_refuses_them_before_the_program_runs():
    result = CliRunner().invoke(main, ["run", "--ray-options", "{}", "train.py"])
    assert result.exit_code == 2
    assert "needs worker_method='ray'" in result.output


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[ray\]"):
        pinlane.DataLoader(range(4), num_workers=1, worker_method="ray")


def test_the_window_has_room_for_a_batch_in_transit_from_each_worker():
    window = AdaptiveWindow(200, 1, False, None, 10**6, in_transit=1)
    window.note_bytes(38 << 20)
    assert window.each == 2
    assert window.size > 400


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def shipped(dataset, **options):
    loader = pinlane.DataLoader(dataset, num_workers=1, **options)
    return dump_job(WorkerJob.of(Options.read(loader, extra_options(loader)), 1))


def test_views_of_a_tensor_are_sent_once_and_stay_views():
    table = torch.arange(2**16, dtype=torch.bfloat16).view(256, -1)
    data, _ = shipped(
        Holder(columns=list(table.T), none=torch.empty(0, 3), rows=pinlane.SharedList("ab"))
    )
    assert len(data) < 2 * table.nbytes
    copy = load_job(data)[0].fetch.dataset
    assert torch.equal(torch.stack(copy.columns), table.T)
    assert len({column.untyped_storage().data_ptr() for column in copy.columns}) == 1
    assert copy.none.shape == (0, 3)
    assert list(copy.rows) == ["a", "b"]


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"dataset\.reader\.parts\[1\], a lock"):
        shipped(Holder(size=3, reader=Holder(parts=["a", threading.Lock()])))
    with pytest.raises(TypeError, match=r"collate_fn\.guard, a lock"):
        shipped(range(4), collate_fn=Holder(guard=threading.Lock()))


def shared_array(shape):
    memory = multiprocessing.RawArray("q", int(np.prod(shape)))
    return np.ctypeslib.as_array(memory).reshape(shape)


SHARED = {
    "tensor": lambda: torch.zeros(2, dtype=torch.bfloat16).share_memory_(),
    "large tensor": lambda: torch.zeros(2, 2**16).share_memory_(),
    "parameter": lambda: torch.nn.Parameter(torch.zeros(2), False).share_memory_(),
    "array of a tensor": lambda: torch.zeros(2).share_memory_().numpy(),
    "tensor of an array": lambda: torch.from_numpy(shared_array(2)),
    "large strided array": lambda: shared_array((4, 2**16)).T[::2],
}


@pytest.mark.parametrize("kind", SHARED)
def test_writes_to_shared_memory_are_found_and_can_be_repeated_in_a_copy(kind):
    dataset = Holder(value=SHARED[kind](), own=torch.zeros(2), array=np.zeros(2))
    data, ours = shipped(dataset)
    job, theirs = load_job(data)
    copy = job.fetch.dataset
    dataset.own += 1
    assert (len(ours.values), ours.changes(thorough=True)) == (1, {})

    dataset.value[1] = 7
    theirs.write(0, ours.changes(thorough=True)[0])
    assert np.all(np.asarray(copy.value[1] == 7))
    assert ours.changes(thorough=True) == theirs.changes(thorough=True) == {}

    copy.value[0] = 1
    assert list(theirs.changes(thorough=True)) == [0]
    assert path_of(job, theirs.values[0]) == "dataset.value"


def test_only_uncounted_writes_to_large_arrays_wait_for_a_thorough_look(monkeypatch):
    monkeypatch.setattr(shared_memory, "monotonic", lambda: 0)
    monkeypatch.setattr(shared_memory, "thread_time", iter(range(100)).__next__)
    small, large = SHARED["array of a tensor"](), SHARED["large tensor"]()
    _, shared = shipped([small, large, large[0]])
    assert shared.changes() == {}
    small[0] = large[1, 5] = 1
    assert list(shared.changes()) == [0, 1]
    large.numpy()[0, 0] = 1
    assert shared.changes() == {}
    monkeypatch.setattr(shared_memory, "monotonic", lambda: 1000)
    assert list(shared.changes()) == [1]


@pytest.mark.full
def test_a_hugging_face_stream_follows_the_trainers_set_epoch():
    import datasets

    stream = datasets.Dataset.from_dict({"x": range(20)}).to_iterable_dataset(4).shuffle(0)
    data, ours = shipped(stream)
    job, theirs = load_job(data)
    first = list(stream)
    stream.set_epoch(3)
    for number, contents in ours.changes().items():
        theirs.write(number, contents)
    assert list(job.fetch.dataset) == list(stream) != first


@pytest.mark.full
def test_torch_does_not_compare_the_workers_with_this_hosts_cores():
    with warnings.catch_warnings(action="error"):
        pinlane.DataLoader(range(4), num_workers=10_000, worker_method="ray")


CONFIG = """
import argparse, os, threading, torch
SIZE = 1
ARGS = argparse.Namespace(flip=False)
TABLE = os.path.join(os.path.dirname(__file__), "table.csv")
EPOCH = torch.zeros(()).share_memory_()
LOCK = threading.Lock()
NOTHING = object()
"""
ROWS = """
import os, its_config
from its_config import ARGS, LOCK, NOTHING

def decode():
    return "plain"

class Rows:
    scale = 1

    def __getitem__(self, index, default=NOTHING):
        with LOCK:
            assert default is NOTHING and ARGS is its_config.ARGS
        variables = [os.getenv("ITS_SPLIT"), os.getenv("ITS_DISK"), os.getenv("ITS_TOKEN")]
        variables += [os.getenv("GLOBAL_RANK"), os.getenv("SLURM_PROCID"), os.getcwd()]
        values = [its_config.SIZE, its_config.LATE, ARGS.flip, self.scale, decode()]
        return values, variables, its_config.TABLE, int(its_config.EPOCH)
"""


def test_a_worker_gets_the_settings_that_a_forked_one_would_inherit(tmp_path, monkeypatch):
    def become(machine, **variables):
        folder = tmp_path / machine
        folder.mkdir()
        (folder / "its_config.py").write_text(CONFIG)
        (folder / "its_rows.py").write_text(ROWS)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.chdir(folder)
        monkeypatch.setattr(os, "environ", variables)
        for name in ("its_config", "its_rows"):
            monkeypatch.setitem(sys.modules, name, None)  # so that it is removed afterwards
            del sys.modules[name]

    become("trainer", ITS_SPLIT="val", ITS_DISK="a", ITS_TOKEN="secret", GLOBAL_RANK="3")
    rows = importlib.import_module("its_rows")
    vars(rows.its_config).update(SIZE=2, LATE=3)
    rows.ARGS.flip = True
    rows.Rows.scale = 4
    rows.decode = os.getcwd
    data, ours = shipped(rows.Rows())
    rows.its_config.EPOCH += 5

    become("node", ITS_SPLIT="train", ITS_DISK="b", SLURM_PROCID="7")
    job, theirs = load_job(data, own_variables={"ITS_DISK"})
    theirs.write(0, ours.changes()[0])
    folder = str(tmp_path / "trainer")
    assert job.fetch.dataset[0] == (
        [2, 3, True, 4, folder],
        ["val", "b", None, "3", None, folder],
        str(tmp_path / "node" / "table.csv"),
        5,
    )
    assert b"secret" not in data


def test_code_that_is_sent_by_value_keeps_its_file_name():
    job, _ = load_job(shipped(range(4), collate_fn=lambda samples: samples)[0])
    assert job.fetch.collate_fn.__code__.co_filename == __file__


def test_a_cached_function_that_cannot_be_imported_is_sent_by_value():
    @functools.lru_cache(7)
    def total(n):
        return n and n + total(n - 1)

    copy = load_job(shipped(Holder(total=total))[0])[0].fetch.dataset.total
    assert (copy(3), *copy.cache_info()[2:]) == (6, 7, 4)


def test_an_open_text_file_is_refused():
    with open(__file__) as file, pytest.raises(TypeError, match=r"dataset\.lines, .* open file"):
        shipped(Holder(lines=file))


@pytest.mark.parametrize("order", "CF")
def test_a_large_memmap_is_opened_again_and_not_copied(tmp_path, monkeypatch, order):
    monkeypatch.setattr(pickler, "_COPIED_BYTES", 1000)
    path = tmp_path / "table.npy"
    np.save(path, np.arange(2**14).reshape(128, -1).copy(order))
    table = np.load(path, mmap_mode="r")
    views = [
        table,
        table[5:, ::-3],
        np.asarray(table).T[7],
        table[3:].view(np.int64),
        table[:2] + 1,
    ]
    data, _ = shipped(views)
    assert len(data) < table.nbytes / 4
    for ours, theirs in zip(load_job(data)[0].fetch.dataset, views, strict=True):
        assert type(ours) is type(theirs)
        assert np.array_equal(ours, theirs)
    with pytest.raises(TypeError, match=r"dataset\.table, a memmap, .* mode='r'"):
        shipped(Holder(table=np.load(path, mmap_mode="r+")))


def test_a_huge_pickle_is_warned_of(monkeypatch):
    monkeypatch.setattr(shipping, "GIB", 10_000)
    with pytest.warns(RuntimeWarning, match="each worker on Ray gets a copy"):
        shipped(torch.zeros(10_000))
