"""Three epochs of DDP. `stop` saves and leaves in the second; `resume` goes on from there."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import pinlane
from tests.integrations.programs.common import SAMPLES, Noisy, ids, report


def train(kind, checkpoint=None, stop=None, **options):
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sampler = DistributedSampler(range(SAMPLES))
    loader = kind(Noisy(), 3, sampler=sampler, num_workers=2, **options)
    first_epoch, steps = 0, []
    if checkpoint is not None and checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        first_epoch = saved["epoch"]
    for epoch in range(first_epoch, 3):
        sampler.set_epoch(epoch)
        for index, noise in loader:
            optimizer.zero_grad()
            model(noise).square().mean().backward()
            optimizer.step()
            steps.append(ids(index) if loader.pin_memory else index.tolist())
            if len(steps) == stop:
                saved = {"model": model.state_dict(), "loader": loader.state_dict()}
                torch.save(saved | {"epoch": epoch}, checkpoint)
                return {"steps": steps}
    return {"steps": steps, "weight": model.module.weight.item()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    checkpoint = Path(sys.argv[2], f"{dist.get_rank()}.pt")
    stop = 5 if sys.argv[1] == "stop" else None
    ours = train(pinlane.DataLoader, checkpoint, stop, pin_memory=True, track_rng=True)
    report({"ours": ours, "stock": train(torch.utils.data.DataLoader)})
    dist.destroy_process_group()
