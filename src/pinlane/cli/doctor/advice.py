"""From the doctor's findings to what the user should change."""

import os
from collections.abc import Iterator

from pinlane.cli.doctor.report import LoaderRoutes, Report
from pinlane.system.limits import how_to_lock_more
from pinlane.system.sizes import GIB, format_size

DEVICE_FILES = {"cuda": "/dev/nvidiactl", "rocm": "/dev/kfd"}
ROOMY_BYTES = GIB  # a few workers' slots of image batches


def advice(report: Report) -> list[str]:
    """Return one sentence for each thing that the user should change."""
    found = [*_on_backends(report), *_on_limits(report)]
    if report.torch_error:
        found.append(f"For the DataLoader, install torch ({report.torch_error}).")
    if any(outcome.status == "failed" for outcome in report.proofs):
        found.append(
            "The driver failed a proof, so pinlane copies where it would rely on that. Try a newer "
            "driver, or run without any layer that intercepts its calls."
        )
    if report.loader:
        found += _on_routes(report.loader)
    return found


def _on_backends(report: Report) -> Iterator[str]:
    """Yield advice on the vendors whose hardware seems to be present."""
    for backend in report.backends:
        name = backend.name
        path = DEVICE_FILES.get(backend.name)
        if path is None:
            continue
        if not backend.usable and os.path.exists(path):
            yield f"{path} exists, but {name} is not usable. {backend.detail}"
        elif backend.usable and report.accelerator == "host":
            yield (
                f"{name} is usable but not in use: install a build of torch for it, or set "
                f"PINLANE_ACCELERATOR={name}."
            )
        elif report.accelerator == name and report.loader and report.loader.device is None:
            yield f"Copies to {name} devices go through torch: install a build of torch for them."


def _on_limits(report: Report) -> Iterator[str]:
    limits = report.limits
    locks = report.accelerator in ("host", "mps") and not limits.memlock_exempt
    if locks and limits.memlock is not None and limits.memlock < ROOMY_BYTES:
        yield f"Batches beyond {format_size(limits.memlock)} go unpinned: {how_to_lock_more()}."
    if limits.pinlane is not None and limits.pinlane < ROOMY_BYTES:
        yield (
            f"Batches beyond {format_size(limits.pinlane)} go unpinned: raise PINLANE_MEMORY_LIMIT."
        )
    if limits.wsl:
        yield (
            "WSL allows little pinned memory and calls a refusal 'out of memory': if you meet it, "
            "lower prefetch_factor or set PINLANE_MEMORY_LIMIT."
        )


def _on_routes(loader: LoaderRoutes) -> Iterator[str]:
    if loader.refusal:
        yield f"The driver refused to register shared memory ({loader.refusal}): try a newer one."
    elif loader.pin_memory != "lend":
        options = {"device=": loader.device, 'fence="current_stream"': loader.current_stream}
        if better := [option for option, route in options.items() if route == "lend"]:
            yield f"To save a copy of each batch, give the DataLoader {' or '.join(better)}."
