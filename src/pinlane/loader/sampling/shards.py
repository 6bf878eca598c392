"""Dividing the rest of a DistributedSampler's epoch among another number of ranks.

Rank r of W takes places r, r + W, ... of one order. So when all ranks have taken as many samples,
those are a prefix of that order, and any one rank's count says where the prefix ends.
"""

import copy
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from pinlane.loader.options import Options, can_share
from pinlane.loader.stateful import is_stateful


class Shard(NamedTuple):
    """A DistributedSampler's `num_replicas` and `rank`."""

    replicas: int
    rank: int


class ShardedOrder(NamedTuple):
    """The order of a loader that can resume with another world size or batch size."""

    sampler: DistributedSampler[Any]
    batching: BatchSampler | None

    @classmethod
    def of(cls, options: Options) -> "ShardedOrder | None":
        """None unless the loader draws as torch's own samplers do, from a dataset without state."""
        sampler = options.index_sampler
        batching = sampler if options.fetch.batched else None
        if batching is not None:
            if type(batching) is not BatchSampler:
                return None
            sampler = batching.sampler
        is_plain = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        if is_plain and not is_stateful(sampler) and can_share(options.fetch.dataset):
            return cls(sampler, batching)
        return None

    def shard(self) -> Shard:
        return Shard(int(self.sampler.num_replicas), int(self.sampler.rank))

    def indices(self, shard: Shard, offset: int) -> list[int]:
        """This shard's part of the order after `offset`, padded or cut as the sampler would."""
        whole: Any = copy.copy(self.sampler)
        whole.num_replicas = 1
        whole.rank = 0
        whole.num_samples = whole.total_size = len(whole.dataset)
        order = list(whole)
        left = max(len(order) - offset, 0)
        each = left // shard.replicas if whole.drop_last else -(-left // shard.replicas)
        places = range(offset + shard.rank, offset + each * shard.replicas, shard.replicas)
        return [order[place % len(order)] for place in places]

    def batches(self, offset: int) -> list[Any]:
        """This rank's batches of the order after `offset`."""
        indices = self.indices(self.shard(), offset)
        if self.batching is None:
            return indices
        return list(BatchSampler(indices, self.batching.batch_size, self.batching.drop_last))
