"""The arithmetic of `num_workers="auto"`, on a model of a machine."""

import os
import time
from collections import namedtuple

import pytest

from pinlane.loader.scheduling.scaling import Interval, Scaler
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
        used = speed * cpu
        queued = (
            max(work - speed * (cpu + sleep), 0) if count * cpu / (cpu + sleep) > machine else 0
        )
        interval = Interval(1.0, speed, 1 - speed * step, work, used, queued, machine - used)
        history.append(scaler.choose(count, interval))
    return history


def test_it_fills_the_cores_and_no_more():
    assert counts(cpu=0.1)[4:] == [16] * 57
    assert max(counts(cpu=0.1, machine=2)) == 2


def test_sleeping_workers_may_outnumber_the_cores():
    assert counts(cpu=0.001, sleep=0.1, machine=2)[-1] == 16


@pytest.mark.parametrize(("cpu", "expected"), [(0.01, 4), (1.9, 2)])
def test_only_sleeping_workers_are_added_on_a_host_with_no_idle_core(cpu, expected):
    assert Scaler(2).choose(2, Interval(1.0, 20, 0.9, 2.0, cpu, 0.0, spare_cores=0.0)) == expected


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
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))  # the launcher's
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


@pytest.mark.parametrize(("launcher", "expected"), [(16, 4), (64, 16)])
def test_ranks_that_share_a_cpuset_divide_it_and_pinned_ranks_do_not(
    monkeypatch, launcher, expected
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(launcher if pid else 16)))
    monkeypatch.setattr(limits, "cgroup_cores", lambda: None)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert cores.share() == expected


def test_cores_count_as_spare_where_the_kernel_reports_only_zeros(monkeypatch):
    times = [namedtuple("Times", "user idle")(0.0, 0.0)] * 1024
    monkeypatch.setattr(cores.psutil, "cpu_times", lambda percpu: times)
    monkeypatch.setattr(cores, "share", lambda: 8)
    spare = cores.SpareCores(lambda: 0.0)
    time.sleep(0.15)
    assert spare.read() > 4


def test_workers_that_only_queue_for_cores_are_given_back():
    assert counts(cpu=0.1, machine=2, first=16)[-1] <= 4


@pytest.mark.parametrize("wait", [0.0, 0.03, 0.3])
def test_idle_workers_are_given_back_although_the_trainer_waits_a_little(wait):
    scaler, count = Scaler(16), 16
    for _ in range(3):
        count = scaler.choose(count, Interval(1.0, 100, wait, 1.5, 0.1, 0.0, 15.0))
    assert count <= 3
