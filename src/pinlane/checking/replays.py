"""Whether the batches come again: in another run, after a resume, and from the reference loader."""

import itertools

from torch.utils.data import default_collate, default_convert

from pinlane.checking.draws import SEED_AUTO, first_states, that_matter
from pinlane.checking.fingerprints import differing, whole
from pinlane.checking.report import CannotJudge, CheckReport, Finding, TrialFailed
from pinlane.checking.spy import GLOBALS
from pinlane.checking.trials import Trials, Variation
from pinlane.loader.options import ExtraOptions
from pinlane.system import torch_private

_SAME_BATCHES = ("cache", "fuse_transforms", "concurrency")  # options that promise them
_GIVE_SEEDS = (
    "give a seed to each generator or shuffle that it makes, or draw from the global generators. "
    "Leave out times and process ids."
)
_NO_GLOBAL_DRAWS = (
    "threads share the global generators, so draw from "
    "np.random.default_rng(pinlane.sample_seed()) instead, or leave concurrency out."
)


def check_runs(trials: Trials, report: CheckReport) -> None:
    """Add a finding if two runs of a program with the same seeds would differ."""
    if trials.unstable:
        attribute, fix = _source_of_difference(trials)
        problem = f"two runs with the same seed differ in {_listed(trials.unstable)}."
        report.findings.append(Finding("not_repeatable", attribute, problem, fix))
        return
    # Forks inherit a generator that was made without a seed, so they agree where runs would not.
    drawing = {
        path: each.is_unseeded
        for trace in trials.watched().traces
        for path, each in trace.generators.items()
        if len(set(each.states)) > 1
    }
    fix = "give it a seed." if trials.is_iterable else SEED_AUTO
    named = {finding.attribute for finding in report.findings if finding.fix.startswith(fix)}
    unseeded = that_matter(trials, {path for path in drawing if drawing[path]})
    problem = "it was made without a seed, so two runs with the same seed differ."
    report.findings += [
        Finding("not_repeatable", path, problem, fix) for path in unseeded if path not in named
    ]
    if unseeded:
        return
    if not trials.loader.in_order:
        raise CannotJudge("in_order=False leaves the order of batches to chance")
    if unknown := that_matter(trials, {path for path in drawing if drawing[path] is None}):
        raise CannotJudge(f"they agree only if {_listed(unknown)} was given a seed")
    report.passed.append("two runs with the same seed agree")


def _source_of_difference(trials: Trials) -> tuple[str, str]:
    """The attribute at fault, and the fix."""
    loader = trials.loader

    def order() -> str:
        return whole(list(itertools.islice(torch_private.index_sampler(loader), trials.batches)))

    def agrees(variation: Variation) -> bool:
        try:
            return trials.run_anew(variation).batches == trials.run_anew(variation).batches
        except CannotJudge:
            return False

    if not trials.is_iterable and trials.call(order) != trials.call(order):
        return _sampler_name(trials), _GIVE_SEEDS
    if trials.has_threads:
        return "multiprocessing_context", "use processes: threads draw in whatever order they run."
    extra = trials.run().extra
    if extra and extra.concurrency > 1 and agrees(Variation(without=frozenset(["concurrency"]))):
        alone = trials.run(spied=True, without=frozenset(["concurrency"]))
        drawing = {path for trace in alone.traces for path in first_states(trace)}
        if extra.seed is None and drawing.intersection(GLOBALS):  # which no seed would mend
            return "concurrency", _NO_GLOBAL_DRAWS
        return "concurrency", SEED_AUTO if extra.seed is None else "leave concurrency out."
    is_custom = loader.collate_fn not in (default_collate, default_convert)
    if is_custom and agrees(Variation(uncollated=True)):
        return "collate_fn", _GIVE_SEEDS
    if (
        not trials.is_iterable
        and trials.workers > 1
        and agrees(Variation(workers=1, without=frozenset(["auto_workers"])))
    ):
        return "dataset", "keep nothing between samples that depends on which worker runs first."
    return "dataset", _GIVE_SEEDS


def check_resume(trials: Trials, report: CheckReport) -> None:
    """Save in mid-epoch, resume in another process, and compare with the unbroken run."""
    if not all(hasattr(type(trials.loader), name) for name in ("state_dict", "load_state_dict")):
        raise CannotJudge("this loader has no state_dict(), so it can only begin an epoch anew")
    if not (middle := len(trials.run().batches) // 2):
        raise CannotJudge("an epoch has only one batch")
    has_position = trials.is_iterable or hasattr(type(trials.loader.dataset), "state_dict")
    attribute = "dataset" if has_position else _sampler_name(trials)
    try:
        unbroken = trials.run(save_after=middle)
        resumed = trials.run(state=unbroken.state, batches=trials.batches - middle).batches
    except TrialFailed as error:
        attribute = _sampler_name(trials) if "sampler" in str(error).lower() else attribute
        problem = f"a resume fails: {str(error).rstrip('.')}."
    else:
        expected = unbroken.batches[middle:]
        fields = trials.stable_difference(expected, resumed)
        extra = unbroken.extra or ExtraOptions()
        keeps_draws = extra.track_rng or (extra.seed is not None and not trials.is_iterable)
        drawing = frozenset(p for trace in trials.watched().traces for p in first_states(trace))
        if fields and drawing and not keeps_draws:
            random_fields = trials.fields_drawn_from(drawing)
            # A rare augmentation may have escaped that trial, but it would not be in every batch.
            pairs = zip(expected, resumed, strict=False)
            if not all(differing([one], [other], random_fields) for one, other in pairs):
                raise CannotJudge(
                    "it draws other random numbers afterwards. With track_rng=True, "
                    "pinlane.DataLoader draws the same"
                )
        if not fields:
            report.passed.append("a resume continues the run")
            return
        problem = f"after a resume, {_listed(fields)} is not what the unbroken run has."
    fix = (
        "have its state_dict() save all that decides the next items, and have load_state_dict() "
        "restore it so that the next epoch does not reset it."
    )
    report.findings.append(Finding("resume", attribute, problem, fix))


def check_reference(trials: Trials, report: CheckReport) -> None:
    """Compare pinlane's batches with torch's or, given a seed, with those of one plain worker."""
    ours = trials.run()
    if (extra := ours.extra) is None:
        return
    in_use = [name for name in _SAME_BATCHES if getattr(extra, name) != getattr(ExtraOptions, name)]
    if extra.seed is None:
        name = "torch's loader"
        reference = trials.run(on_torch=True)
    else:
        name = "a plain loader with this seed"
        workers = None if trials.is_iterable else min(trials.workers, 1)
        reference = trials.run(workers=workers, without=_leaving_out(*in_use, "auto_workers"))
    if fields := trials.stable_difference(ours.batches, reference.batches):
        mending = (
            option
            for option in in_use
            if not trials.stable_difference(
                trials.run(without=_leaving_out(option)).batches, reference.batches
            )
        )
        option = next(mending, None)
    elif extra.cache is not None:  # which serves nothing before the second epoch
        cached = trials.run(epochs=2).later_batches
        uncached = trials.run(epochs=2, without=_leaving_out("cache")).later_batches
        fields = trials.stable_difference(cached, uncached)
        option = "cache"
    if not fields:
        report.passed.append(f"the batches are those of {name}")
        return
    if option == "concurrency" and extra.seed is None:
        raise CannotJudge("concurrency changes the random draws, unless there is a seed")
    if option is not None:
        fix = f"leave {option} out."
    elif extra.seed is not None:
        fix = "make each sample depend only on its index and on random draws, not on earlier ones."
    else:
        fix = "use torch's loader for this dataset, and report the difference to pinlane."
    problem = f"{_listed(fields)} differs from that of {name}."
    report.findings.append(Finding("differs_from_reference", option or "dataset", problem, fix))


def _leaving_out(*names: str) -> frozenset[str]:
    return frozenset((*names, "cache_dir") if "cache" in names else names)


def _sampler_name(trials: Trials) -> str:
    loader = trials.loader
    is_given = loader.batch_size is None and loader.batch_sampler is not None
    return "batch_sampler" if is_given else "sampler"


def _listed(fields: list[str]) -> str:
    return fields[0] + (f" (and {len(fields) - 1} more)" if len(fields) > 1 else "")
