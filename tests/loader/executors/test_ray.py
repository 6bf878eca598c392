"""What needs no cluster. The rest is in on_ray.py, which runs where Ray can reach nothing."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import pinlane
from benchmarks.ray.isolation import ISOLATED
from pinlane.cli.main import main
from pinlane.loader.dataloader import extra_options
from pinlane.loader.options import Options
from pinlane.loader.scheduling.window import AdaptiveWindow
from pinlane.loader.worker.maker import WorkerJob
from pinlane.loader.worker.shipping import dump_job, load_job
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


def shipped(dataset, persistent=False, **options):
    loader = pinlane.DataLoader(dataset, num_workers=1, **options)
    return dump_job(WorkerJob.of(Options.read(loader, extra_options(loader)), 1), persistent)


def test_views_of_a_tensor_are_sent_once_and_stay_views():
    table = torch.arange(2**16, dtype=torch.bfloat16).view(256, -1)
    data = shipped(
        Holder(columns=list(table.T), none=torch.empty(0, 3), rows=pinlane.SharedList("ab"))
    )
    assert len(data) < 2 * table.nbytes
    copy = load_job(data).fetch.dataset
    assert torch.equal(torch.stack(copy.columns), table.T)
    assert len({column.untyped_storage().data_ptr() for column in copy.columns}) == 1
    assert copy.none.shape == (0, 3)
    assert list(copy.rows) == ["a", "b"]


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match=r"dataset\.reader\.parts\[1\], a lock"):
        shipped(Holder(size=3, reader=Holder(parts=["a", threading.Lock()])))
    with pytest.raises(TypeError, match=r"collate_fn\.guard, a lock"):
        shipped(range(4), collate_fn=Holder(guard=threading.Lock()))


def test_persistent_workers_refuse_a_tensor_whose_changes_they_would_miss():
    dataset = Holder(epoch=torch.ones(1).share_memory_())
    with pytest.raises(pinlane.WorkerError, match=r"dataset\.epoch is in shared memory"):
        shipped(dataset, persistent=True)
    assert load_job(shipped(dataset)).fetch.dataset.epoch.tolist() == [1]
