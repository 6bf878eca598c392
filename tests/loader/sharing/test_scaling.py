"""The arithmetic of `num_workers="auto"` and of splitting, on a model of a machine."""

import os

import pytest

from pinlane.loader.options import FetchOptions
from pinlane.loader.sharing.messages import Report
from pinlane.loader.sharing.scaling import Interval, Scaler
from pinlane.loader.sharing.splitting import Splitter
from pinlane.system import cores, limits


def counts(*, cpu, sleep=0.0, step=0.001, machine=16, most_speed=1e9, first=2, luck=None):
    """The number of workers in each second. `cpu`, `sleep` and `step` are seconds per batch.

    `luck` maps a second to how many times faster than usual its samples are.
    """
    scaler, history = Scaler(machine), [first]
    for second in range(60):
        count = history[-1]
        supply = min(count / (cpu + sleep), machine / cpu, most_speed) * (luck or {}).get(second, 1)
        speed = min(supply, 1 / step)
        work = count * speed / supply
        interval = Interval(1.0, speed, 1 - speed * step, work, speed * cpu, machine - speed * cpu)
        history.append(scaler.choose(count, interval))
    return history


def test_it_fills_the_cores_and_no_more():
    assert counts(cpu=0.1)[4:] == [16] * 57
    assert max(counts(cpu=0.1, machine=2)) == 2


def test_sleeping_workers_may_outnumber_the_cores():
    assert counts(cpu=0.001, sleep=0.1, machine=2)[-1] == 16


@pytest.mark.parametrize(("cpu", "expected"), [(0.01, 4), (1.9, 2)])
def test_only_sleeping_workers_are_added_on_a_host_with_no_idle_core(cpu, expected):
    assert Scaler(2).choose(2, Interval(1.0, 20, 0.9, 2.0, cpu, spare_cores=0.0)) == expected


@pytest.mark.parametrize("first", [1, 16])
def test_it_settles_on_what_the_trainer_needs(first):
    assert set(counts(cpu=0.3, step=0.1, first=first)[6:]) == {4}


def test_workers_that_do_not_help_are_given_back_and_seldom_tried_again():
    history = counts(cpu=0.001, sleep=0.1, most_speed=39)
    assert (history.count(4), history.count(8)) == (48, 12)
    assert history[34:] == [4] * 27


@pytest.mark.parametrize("second", range(4))
@pytest.mark.parametrize("factor", [0.3, 2.5])
def test_one_slow_or_fast_interval_does_not_keep_out_workers_that_help(second, factor):
    history = counts(cpu=0.001, sleep=0.1, machine=2, luck={second: factor})
    assert history[13:] == [16] * 48


def test_the_share_of_cores_heeds_affinity_quota_and_other_ranks(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(limits, "usable_cores", lambda: 32)
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    assert cores.share() == 32
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),3")
    assert cores.share() == 16
    (tmp_path / "own").write_text("0::/job/task\n")
    (tmp_path / "job/task").mkdir(parents=True)
    (tmp_path / "job/task/cpu.max").write_text("max 100000\n")
    (tmp_path / "job/cpu.max").write_text("1000000 100000\n")
    assert cores.share() == 2.5
    (tmp_path / "own").write_text("3:cpu,cpuacct:/\n")
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text("200000\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert cores.share() == 1


@pytest.mark.parametrize(
    ("seconds", "overhead", "workers", "pieces"),
    [
        (0.03, 1e-4, 8, 32),
        (0.01, 1e-4, 8, 16),
        (1e-3, 1e-5, 8, 8),
        (1e-5, 0, 8, 1),
        (1e-3, 1e-3, 8, 1),
        (0.01, 0, 1, 1),
    ],
)
def test_only_samples_that_cost_much_more_than_passing_them_on_are_split(
    seconds, overhead, workers, pieces
):
    splitter = Splitter(FetchOptions(range(9), list, False, True, False, 32, seeded=True))
    splitter.split(32, workers)
    splitter.observe(32 * seconds, 32, Report(0, overhead=overhead))
    assert splitter.split(32, workers)[0] == pieces
