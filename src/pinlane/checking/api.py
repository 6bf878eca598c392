"""`check`, which runs each part and collects the report."""

import functools
import time
from collections.abc import Callable
from typing import Any

from pinlane.checking.draws import check_draws
from pinlane.checking.ranks import RankExchange, check_ranks, distributed_sampler, summarize
from pinlane.checking.replays import check_reference, check_resume, check_runs
from pinlane.checking.report import CannotJudge, CheckReport
from pinlane.checking.streams import check_stream
from pinlane.checking.trials import Trials
from pinlane.integrations._wrappers import inner_loader
from pinlane.loader.options import check_integer
from pinlane.loader.sampling.frameworks import accelerate_wrapper
from pinlane.vision.scope import load_kernel

SET_EPOCH_UNSEEN = "whether your loop calls sampler.set_epoch(). pinlane run --check sees that."


def check(loader: object, batches: int = 8, *, timeout: float = 60.0) -> CheckReport:
    """Try a loader for mistakes that do not stop the loss from falling.

    It looks for workers, ranks or epochs that repeat random draws, for workers or ranks that get
    the same samples, and for batches that differ between two runs, after a resume, or from those
    without pinlane's options. The loader runs only in forked processes, so it, its dataset and all
    generators stay as they are. To compare ranks, call it on each.

    Args:
        loader: A torch DataLoader of any class, or a framework's wrapper around one.
        batches: How many batches each trial takes. It takes at least two from each worker.
        timeout: Seconds for the whole check. What is left then is reported as not judged.

    Returns:
        A report with `ok`, `findings` and `not_judged`, which prints as a few lines.

    Raises:
        TypeError: If `loader` is no DataLoader and wraps none.
        ValueError: If `batches` is below 2, or `timeout` is not between 0 and a day.

    Example:
        >>> check(torch.utils.data.DataLoader(range(64), batch_size=4, shuffle=True)).ok
        True
    """
    inner = inner_loader(loader, "check")
    check_integer("batches", batches, least=2)
    if not (isinstance(timeout, int | float) and 0 < timeout <= 86400):
        raise ValueError(f"timeout must be a number of seconds, up to a day; got {timeout!r}")
    trials = Trials(inner, int(batches), time.monotonic() + timeout)
    report = CheckReport()
    exchange = RankExchange(inner)
    parts: dict[str, Callable[[Trials, CheckReport], None]] = {
        "repeated draws": check_draws,
        "duplicate items": check_stream,
        "two runs": check_runs,
        "a resume": check_resume,
        "the reference's batches": check_reference,
    }
    try:
        if not trials.run().batches:
            raise CannotJudge("the loader gave no batch")
    except CannotJudge as reason:
        report.not_judged.append(_sentence("anything", reason))
        exchange.publish(None)
        return report
    if (extra := trials.run().extra) is not None and extra.fuse_transforms:
        load_kernel()  # once, instead of in every trial
    if exchange.size > 1 and not _is_dispatched(loader, inner):
        parts["ranks"] = functools.partial(check_ranks, exchange=exchange)
        try:
            exchange.publish(summarize(trials))
        except CannotJudge:  # which `check_ranks` meets again, and reports
            exchange.publish(None)
    for subject, part in parts.items():
        try:
            part(trials, report)
        except CannotJudge as reason:
            report.not_judged.append(_sentence(subject, reason))
    if (sampler := distributed_sampler(inner)) is not None:
        if exchange.size == 1 and sampler.num_replicas > 1:
            report.not_judged.append("ranks: torch.distributed is not initialized.")
        if sampler.shuffle:
            report.not_judged.append(SET_EPOCH_UNSEEN)
    return report


def _sentence(subject: str, reason: CannotJudge) -> str:
    return f"{subject}: {str(reason).rstrip('.')}."


def _is_dispatched(loader: object, inner: Any) -> bool:
    """Whether Accelerate reads on the first rank only, and divides each batch among the others."""
    wrappers = (loader, accelerate_wrapper(inner.dataset))
    return any(type(wrapper).__name__ == "DataLoaderDispatcher" for wrapper in wrappers)
