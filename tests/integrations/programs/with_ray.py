"""Ray Train with two workers on a cluster of this machine alone."""

import os

import ray
import ray.train.torch
import torch
import torch.distributed as dist
from torch.utils import data

import pinlane
from benchmarks.ray.cluster import add_node, cluster
from pinlane.integrations.ray import prepare_data_loader
from tests.integrations.programs.common import SAMPLES, Noisy, Stream, ids, report


class ByRank(data.IterableDataset):
    """Shards itself by the process group, which it cannot use for anything else."""

    def __iter__(self):
        yield from range(dist.get_rank(), 8, dist.get_world_size())
        dist.all_reduce(torch.zeros(1))


def on_ray():
    loader = pinlane.DataLoader(ByRank(), 4, num_workers=1, worker_method="ray")
    batches = iter(prepare_data_loader(loader))
    first = next(batches).tolist()
    try:
        return first, next(batches, None)
    except pinlane.WorkerError as error:
        return first, str(error)


def refusal(loader):
    try:
        prepare_data_loader(loader)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def epochs(loader, read, model):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        seen.append([])
        for index, noise in loader:
            optimizer.zero_grad()
            model(noise).sum().backward()
            optimizer.step()
            seen[-1].append(read(index))
    return seen


def train(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
    options = {"num_workers": 2, "persistent_workers": True, "max_worker_restarts": 3}
    loader = prepare_data_loader(pinlane.DataLoader(Noisy(), 3, True, pin_memory=True, **options))
    stock = ray.train.torch.prepare_data_loader(data.DataLoader(Noisy(), 3, True))
    result = {
        "ours": epochs(loader, ids, model),
        "stock": epochs(stock, torch.Tensor.tolist, model),
        "options kept": all(getattr(loader, name) == options[name] for name in options),
    }

    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    result["resumed"] = [ids(index) for index, _ in loader]
    loader.close()

    in_order = prepare_data_loader(
        pinlane.DataLoader(range(SAMPLES), 12, pin_memory=True), auto_transfer=False
    )
    result["in order"] = [ids(batch) for batch in in_order]
    weighted = pinlane.DataLoader(Noisy(), sampler=data.WeightedRandomSampler([1] * SAMPLES, 24))
    stream = pinlane.DataLoader(Stream())
    result["left alone"] = [
        prepare_data_loader(loader) is loader,
        prepare_data_loader(stream) is stream,
        prepare_data_loader(weighted, add_dist_sampler=False) is weighted,
    ]
    batched = pinlane.DataLoader(Noisy(), batch_sampler=[[0, 1]])
    result["refusals"] = [refusal(each) for each in (weighted, batched, data.DataLoader(Noisy()))]
    if dist.get_rank() == 1:
        result["on ray"] = on_ray()
    report(result, ray.train.get_context().get_world_rank(), config["folder"])


if __name__ == "__main__":
    with cluster() as nodes:
        add_node(nodes, 3)
        ray.init()
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"folder": os.getcwd()},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=os.getcwd()),
        ).fit()
