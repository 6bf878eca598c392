"""`stop` saves in mid-epoch, as a distributed checkpoint and as JSON; `resume` loads both."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.utils.data import DistributedSampler

import pinlane
from tests.integrations.programs.common import report
from tests.loader.datasets import ResumableStream, Table, noise

LENGTH, BATCHES_BEFORE = 25, 2


def sample(index):
    return [index, noise()]


def make_loader(name):
    """Each world size has its own batch size. A map-style dataset's workers change too."""
    size, rank = dist.get_world_size(), dist.get_rank()
    if name == "stream":
        data = ResumableStream(LENGTH, lambda index: [index + LENGTH * rank, noise()])
        return pinlane.DataLoader(data, 3, num_workers=2, collate_fn=list, track_rng=True)
    data = Table(LENGTH, sample)
    options = {"seed": 0} if name == "seeded" else {"track_rng": True}
    options |= {"sampler": DistributedSampler(data), "num_workers": size - 1, "collate_fn": list}
    return pinlane.DataLoader(data, 5 - size, **options)


def stop(name, folder):
    loader = make_loader(name)
    loader.set_epoch(3)
    batches = iter(loader)
    before = [next(batches) for _ in range(BATCHES_BEFORE)]
    dcp.save({"loader": loader}, checkpoint_id=folder / name)
    if dist.get_rank() == 1:
        (folder / f"{name}.json").write_text(json.dumps(loader.state_dict()))
    return {"before": before, "rest": list(batches)}


def resume(name, folder):
    def from_dcp(loader):
        dcp.load({"loader": loader}, checkpoint_id=folder / name)

    def from_json(loader):
        loader.load_state_dict(json.loads((folder / f"{name}.json").read_text()))

    result = {}
    for load in (from_dcp, from_json):
        loader = make_loader(name)
        try:
            load(loader)
            result[load.__name__] = list(loader)
        except (ValueError, CheckpointException) as error:
            result[load.__name__] = str(error)
    return result


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    folder, names, result = Path(sys.argv[2]), ("seeded", "tracked", "stream"), {}
    if sys.argv[1] == "stop":
        result["stopped"] = {name: stop(name, folder) for name in names}
        dist.barrier()
    torch.manual_seed(9)
    report(result | {name: resume(name, folder) for name in names})
    dist.destroy_process_group()
