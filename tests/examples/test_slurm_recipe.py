"""The Slurm recipe of docs/resuming.md, as it is printed there, with real signals."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch.utils.data import DistributedSampler

import pinlane
from tests.integrations.launch import LOCAL_AND_QUIET, flat, free_port
from tests.loader.datasets import Table
from tests.support import example_with

LENGTH, SIGNAL_AFTER = 44, 8  # two ranks take six steps an epoch

FAKE_SRUN = """#!/bin/bash
trap : TERM
for ((rank = 0; rank < SLURM_NTASKS; rank++)); do
    (trap : TERM; SLURM_PROCID=$rank "$@"; echo $? > "exit-$SLURM_NTASKS-$rank") &
done
until wait; do :; done
"""

PROJECT = f"""
import json, os, pathlib, time
import torch

RANK, SIZE = os.environ["SLURM_PROCID"], os.environ["SLURM_NTASKS"]

class Noisy:
    def __len__(self):
        return {LENGTH}

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(())])

dataset = Noisy()

def make_model():
    model = torch.nn.Linear(2, 1)
    model.register_buffer("steps", torch.tensor(0))
    model = torch.nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.SGD(model.parameters(), 0.001)

def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).mean().backward()
    optimizer.step()
    model.module.steps += 1
    with open(f"seen-{{SIZE}}-{{RANK}}", "a") as log:
        print(json.dumps([int(model.module.steps), batch.tolist()]), file=log)
    if model.module.steps == {SIGNAL_AFTER}:
        pathlib.Path(f"ready-{{RANK}}").touch()
        while not os.path.exists("signalled"):
            time.sleep(0.01)
"""


@contextlib.contextmanager
def job(folder, tasks):
    env = os.environ | LOCAL_AND_QUIET | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    env |= {"SLURM_NTASKS": str(tasks), "MASTER_PORT": str(free_port())}
    shell = subprocess.Popen(["bash", "job.sh"], cwd=folder, env=env, start_new_session=True)
    try:
        yield shell
    finally:
        if shell.poll() is None:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()


def results(folder, tasks):
    """The tasks' exit codes, the steps' numbers, and the samples in the sampler's order."""
    codes = [int((folder / f"exit-{tasks}-{rank}").read_text()) for rank in range(tasks)]
    logs = [(folder / f"seen-{tasks}-{rank}").read_text().splitlines() for rank in range(tasks)]
    steps = [list(map(json.loads, lines)) for lines in zip(*logs, strict=True)]
    samples = flat(flat(zip(*(batch for _, batch in step), strict=True)) for step in steps)
    return codes, [step[0][0] for step in steps], samples


def epoch_of_one_process(epoch):
    data = Table(LENGTH, lambda index: [index, torch.rand(()).item()])
    loader = pinlane.DataLoader(data, None, sampler=DistributedSampler(data, 1, 0), seed=0)
    loader.set_epoch(epoch)
    return list(loader)


@pytest.mark.full
def test_two_tasks_are_pre_empted_and_three_finish(tmp_path):
    files = {
        "job.sh": example_with("resuming.md", "#SBATCH"),
        "train.py": example_with("resuming.md", "SLURM_PROCID"),
        "my_project.py": PROJECT,
        "srun": FAKE_SRUN,
        "scontrol": "#!/bin/sh\necho 127.0.0.1",
        "python": f'#!/bin/sh\nexec "{sys.executable}" "$@"',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    with job(tmp_path, 2) as shell:
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("ready-*"))) < 2:
            assert shell.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        processes = psutil.Process(shell.pid).children(recursive=True)
        assert len(processes) >= 2 + 2 * 2  # the tasks and their workers
        for process in [shell, *processes]:
            process.send_signal(signal.SIGTERM)
        (tmp_path / "signalled").touch()
        shell.wait(60)
        assert psutil.wait_procs(processes, 30)[1] == []
    codes, steps, before = results(tmp_path, 2)
    assert (codes, steps) == ([143, 143], list(range(1, SIGNAL_AFTER + 1)))

    with job(tmp_path, 3) as shell:
        shell.wait(120)
    codes, steps, after = results(tmp_path, 3)
    assert (codes, steps[0]) == ([0, 0, 0], SIGNAL_AFTER + 1)

    # Three tasks pad the rest of the second epoch, and the third, to a multiple of three.
    seen, second_padding = before + after, slice(2 * LENGTH, 2 * LENGTH + 2)
    del seen[second_padding], seen[-1]
    assert seen == flat(map(epoch_of_one_process, range(3)))
