"""Whether workers or epochs repeat the same random draws.

Equal values prove nothing: a flip has two outcomes, and a dataset may repeat itself. So a generator
is at fault only if it begins in the same state twice, keeps drawing, and changes the batches when
it is given another seed.
"""

import itertools
import os
import re
from collections.abc import Iterable

from pinlane.checking.report import CannotJudge, CheckReport, Finding
from pinlane.checking.spy import GLOBALS, WorkerTrace
from pinlane.checking.trials import Trials

SEED_AUTO = 'pass seed="auto" to pinlane.DataLoader or install(), or --seed auto to pinlane run.'
_MOST_TRIED_ALONE = 3


def check_draws(trials: Trials, report: CheckReport) -> None:
    """Compare the workers of one epoch, and each worker with its successor in the next."""
    if not trials.workers:
        return  # one process goes on drawing from the same generators
    watched = trials.watched()
    if watched.extra and watched.extra.concurrency > 1 and watched.extra.seed is None:
        raise CannotJudge("with concurrency and no seed, each thread has generators of its own")
    in_workers: set[str] = set()
    in_epochs: set[str] = set()
    for one, other in itertools.combinations(watched.traces, 2):
        alike = {path for path, _ in first_states(one).items() & first_states(other).items()}
        if one.epoch == other.epoch:
            in_workers |= alike
        elif one.id == other.id:
            in_epochs |= alike
    groups = {
        "every worker and every epoch repeats": in_workers & in_epochs,
        "every worker repeats": in_workers - in_epochs,
        "every epoch repeats": in_epochs - in_workers,
    }
    before = len(report.findings), len(report.not_judged)
    for who, paths in groups.items():
        for attribute in at_fault(trials, paths, report):
            if paths.isdisjoint(in_workers) and _has_equal_epochs(trials):
                report.not_judged.append(
                    f"{attribute} gives the same batches in every epoch. That is right for a "
                    "validation set with fixed noise, and wrong for training."
                )
            else:
                report.findings.append(_finding(trials, attribute, who))
    if before == (len(report.findings), len(report.not_judged)):
        report.passed.append("workers and epochs repeat no random draws")


def _has_equal_epochs(trials: Trials) -> bool:
    """Whether each sample keeps its noise. Only then can a repeat be on purpose."""
    watched = trials.watched()
    if not watched.later_batches:
        return False
    return not trials.stable_difference(watched.batches, watched.later_batches)


def first_states(trace: WorkerTrace) -> dict[str, str]:
    """Return the first state of each generator that the worker keeps drawing from."""
    return {path: each.states[0] for path, each in trace.generators.items() if each.keeps_drawing}


def at_fault(trials: Trials, paths: set[str], report: CheckReport) -> list[str]:
    """Of generators that repeat, return those that change the batches, or what holds them all."""
    if trials.is_iterable:
        traces = trials.watched().traces
        of_transforms = {p for t in traces for p, g in t.generators.items() if g.is_transforms}
        if (others := paths - of_transforms) and trials.fields_drawn_from(frozenset(others)):
            report.not_judged.append(
                f"{_holder(others)} repeats its draws. That is right if it shuffles a stream "
                "before it is divided, and wrong if it augments."
            )
        paths = paths & of_transforms
    return that_matter(trials, paths)


def that_matter(trials: Trials, paths: set[str]) -> list[str]:
    """Return the generators that change the batches. Many are named by what holds them."""
    found = []
    for group in (paths.intersection(GLOBALS), paths.difference(GLOBALS)):
        if not (group and trials.fields_drawn_from(frozenset(group))):
            continue
        if len(group) > _MOST_TRIED_ALONE:
            found.append(_holder(group))
        else:
            found += [path for path in sorted(group) if trials.fields_drawn_from(frozenset([path]))]
    return found


def _holder(paths: Iterable[str]) -> str:
    """The longest path that leads to all of these, or else the first of them."""
    steps = [re.split(r"(?=[.\[])", path) for path in sorted(paths)]
    common = os.path.commonprefix(steps)  # noqa: RUF071 (these are lists)
    return "".join(common if len(common) > 1 else steps[0])


def _finding(trials: Trials, attribute: str, who: str) -> Finding:
    problem = f"{who} the same random draws"
    if attribute in GLOBALS:
        return Finding(
            "repeated_draws",
            "worker_init_fn" if trials.loader.worker_init_fn else "generator",
            f"{problem}, because {attribute} gets the same seed each time.",
            "seed it from torch.initial_seed() % 2**32, or leave the seeding to the loader.",
        )
    fix = SEED_AUTO
    if trials.is_iterable:  # where a seed reaches only the global generators
        fix = "seed it in worker_init_fn, from torch.initial_seed() % 2**32."
    if _has_equal_epochs(trials):
        fix += " For noise that is fixed on purpose, make a generator from each sample's index."
    return Finding("repeated_draws", attribute, f"{problem}, from a copy of one state.", fix)
