"""What resuming must know of Lightning and of Hugging Face streams, without importing them."""

import sys
from types import FrameType
from typing import Any


def lightning_loop(*methods: str) -> Any:
    """Lightning's fit loop, if one of these methods of its training loops is the caller.

    Its checkpoints count batches differently from the loader, and it has no hook to say so.
    """
    if "lightning" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package, _, module = frame.f_globals.get("__name__", "").partition(".loops.")
        if package in ("lightning.pytorch", "pytorch_lightning") and module != "fetchers":
            ours = module in ("fit_loop", "training_epoch_loop") and frame.f_code.co_name in methods
            return frame.f_locals["self"].trainer.fit_loop if ours else None
        frame = frame.f_back
    return None


def lightning_reads_ahead() -> bool:
    """Where a training loader has no length, it holds one batch that it has not trained on."""
    if (loop := lightning_loop("setup_data", "on_run_start", "advance")) is None:
        return False
    try:
        sum(map(len, loop._combined_loader.flattened))
    except Exception:
        return True
    return False


def lightning_next_epoch(loop: Any) -> int | None:
    """From a checkpoint at its last batch it begins the next epoch, with the resumed iterator."""
    batches = loop.epoch_loop.batch_progress
    if batches.is_last_batch and batches.total.completed < batches.total.processed:
        return int(loop.epoch_progress.current.processed) + 1
    return None


def is_hugging_face_stream(obj: object) -> bool:
    """It ignores a loaded state of another epoch, and applies one of its own to every pass."""
    names = ((kind.__module__, kind.__name__) for kind in type(obj).__mro__)
    return ("datasets.iterable_dataset", "IterableDataset") in names


def is_common_stream(dataset: object) -> bool:
    """Every rank reads all of it and keeps a part, so all ranks must make the same draws."""
    names = ((kind.__module__, kind.__name__) for kind in type(dataset).__mro__)
    return ("accelerate.data_loader", "IterableDatasetShard") in names
