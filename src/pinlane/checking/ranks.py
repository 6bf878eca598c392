"""Whether two ranks of a job get the same samples, or the same random draws.

Neighbouring ranks leave each other a summary in torch.distributed's store. That is no collective,
so a rank that checks alone only waits a few seconds.
"""

import json
import time
from collections import Counter
from typing import Any

from torch.utils.data import DistributedSampler, SequentialSampler

from pinlane.checking.draws import SEED_AUTO, at_fault, first_states
from pinlane.checking.fingerprints import short_hash
from pinlane.checking.report import CannotJudge, CheckReport, Finding
from pinlane.checking.spy import GLOBALS
from pinlane.checking.trials import Trials
from pinlane.loader.contents.walk import attributes
from pinlane.loader.resume.epoch import world
from pinlane.loader.sampling.parts import sampler_chain
from pinlane.system import torch_private

_ARRIVAL_SECONDS = 5.0
_checks = Counter[str]()
"""How many loaders of each kind this rank has checked. Ranks pair their checks by that number."""


class RankExchange:
    """One check's place in the store. Make it first, so that the neighbour knows to wait."""

    def __init__(self, loader: Any) -> None:
        self.size, self.rank = world()
        self.neighbour = self.rank ^ 1 if self.rank ^ 1 < self.size else self.rank - 1
        parts = (loader.dataset, *sampler_chain(torch_private.index_sampler(loader)))
        kind = short_hash([type(part).__qualname__ for part in parts])
        _checks[kind] += 1
        self._key = f"pinlane/check/{kind}/{_checks[kind]}"
        self._has_published = False
        if self.size > 1:
            self._store = torch_private.default_store()
            self._store.set(f"{self._key}/{self.rank}/begun", "")

    def publish(self, summary: dict[str, Any] | None) -> None:
        """Leave this rank's summary, or None if there will be none. Only the first call counts."""
        if self.size > 1 and not self._has_published:
            self._has_published = True
            self._store.set(f"{self._key}/{self.rank}", json.dumps(summary))

    def receive(self, deadline: float) -> dict[str, Any]:
        """Return the neighbour's summary."""
        key = f"{self._key}/{self.neighbour}"
        arrival = time.monotonic() + _ARRIVAL_SECONDS
        try:
            while not self._store.check([key]):
                if time.monotonic() > (
                    deadline if self._store.check([f"{key}/begun"]) else arrival
                ):
                    raise CannotJudge(f"rank {self.neighbour} did not check this loader in time")
                time.sleep(0.05)
            summary: dict[str, Any] | None = json.loads(self._store.get(key))
        except RuntimeError as error:  # the rank that holds the store has ended
            raise CannotJudge(f"rank {self.neighbour} cannot be reached") from error
        if summary is None:
            raise CannotJudge(f"rank {self.neighbour} could not try its loader")
        return summary


def distributed_sampler(loader: Any) -> DistributedSampler[Any] | None:
    """Return the loader's DistributedSampler, unless a subclass draws its own order."""
    for part in sampler_chain(torch_private.index_sampler(loader)):
        if getattr(type(part), "__iter__", None) is DistributedSampler.__iter__:
            return part  # type: ignore[no-any-return]
    return None


def summarize(trials: Trials) -> dict[str, Any]:
    """Return what another rank needs to compare itself with this one."""
    watched = trials.watched()
    summary: dict[str, Any] = {
        "batches": [short_hash(sorted(batch.items())) for batch in watched.batches],
        "draws": [
            f"{trace.id} {state} {path}"
            for trace in watched.traces
            for path, state in first_states(trace).items()
            if trace.epoch == 0
        ],
    }
    for part in sampler_chain(torch_private.index_sampler(trials.loader)):
        held = attributes(part)
        shard = [held.get("num_replicas"), held.get("rank")]
        if all(type(number) is int for number in shard):
            summary["shard"] = shard
    if (sampler := distributed_sampler(trials.loader)) is not None and sampler.shuffle:
        summary["order"] = [int(sampler.total_size), int(sampler.seed + sampler.epoch)]
    return summary


def check_ranks(trials: Trials, report: CheckReport, exchange: RankExchange) -> None:
    """Compare this rank with its neighbour."""
    ours = summarize(trials)
    theirs = exchange.receive(trials.deadline)
    both = "ranks {} and {}".format(*sorted((exchange.rank, exchange.neighbour)))
    shard = ours.get("shard")
    is_one_shard = shard is not None and shard == theirs.get("shard")
    if shard is not None and is_one_shard and shard[0] < exchange.size:
        raise CannotJudge(f"the sampler gives {both} one shard, as tensor parallelism needs")
    if finding := _shared_samples(trials, ours, theirs, both):
        report.findings.append(finding)
        return
    before = len(report.findings)
    alike = {draw.split(" ", 2)[2] for draw in set(ours["draws"]) & set(theirs["draws"])}
    for path in at_fault(trials, alike, report):
        fix = "give each rank its own seed, such as seed + rank."
        if path not in GLOBALS and not trials.is_iterable:
            fix = SEED_AUTO
        elif path in GLOBALS and trials.workers and trials.loader.generator is not None:
            path = "generator"
        problem = f"{both} repeat the same random draws."
        report.findings.append(Finding("repeated_draws", path, problem, fix))
    if len(report.findings) == before:
        report.passed.append(f"{both} have their own batches and draws")


def _shared_samples(
    trials: Trials, ours: dict[str, Any], theirs: dict[str, Any], both: str
) -> Finding | None:
    if "shard" in ours and ours["shard"] == theirs.get("shard"):
        problem = f"{both} both take shard {ours['shard'][1]}."
        return Finding("shared_samples", "sampler.rank", problem, "pass the global rank.")
    if "order" in ours and "order" in theirs and ours.get("shard", [1])[0] > 1:
        (size, seed) = ours["order"]
        (their_size, their_seed) = theirs["order"]
        if size == their_size and seed != their_seed:
            problem = f"{both} shuffle differently, so they share some samples and miss others."
            fix = "give the sampler the same seed and epoch on every rank."
            return Finding("shared_samples", "sampler.seed", problem, fix)
    if "shard" in ours or ours["batches"] != theirs["batches"]:
        return None
    innermost = list(sampler_chain(torch_private.index_sampler(trials.loader)))[-1]
    if not trials.is_iterable and type(innermost) is SequentialSampler:
        raise CannotJudge(f"{both} read the same samples in order, which suits only validation")
    if len(set(ours["batches"])) < 2:
        raise CannotJudge("all batches are equal")
    problem = f"{both} get the same batches."
    if trials.is_iterable:
        fix = "yield only this rank's part, by torch.distributed.get_rank()."
        return Finding("shared_samples", "dataset.__iter__", problem, fix)
    return Finding(
        "shared_samples", "sampler", problem, "pass sampler=DistributedSampler(dataset)."
    )
