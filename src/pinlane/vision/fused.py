"""`fuse`: one pipeline, fused wherever it is called."""

from typing import Any

from pinlane.system import installed
from pinlane.vision.report import FusionReport
from pinlane.vision.scope import SEVERAL_INPUTS, load_kernel, tell_scope
from pinlane.vision.steps import kind_of, steps_of


class Fused:
    """What `fuse` returns. Call it like the pipeline.

    Attributes:
        transform: The pipeline itself. An edit of it applies from the next call.
    """

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self._notes = FusionReport()

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        transform = self.transform
        if len(inputs) != 1 or named:
            self._notes.add(type(transform).__name__, SEVERAL_INPUTS)
            return transform(*inputs, **named)
        steps = steps_of(transform) if kind_of(transform).role == "pipeline" else [transform]
        result = load_kernel()(self._notes).through(steps, inputs[0])
        tell_scope(self._notes)
        return result

    @property
    def report(self) -> str:
        """Which steps this process has fused so far, and why the others ran as written."""
        return str(self._notes)

    def __repr__(self) -> str:
        return f"fuse({self.transform!r})"


def fuse(transform: Any) -> Fused:
    """Return a faster callable that gives the same bits as an image pipeline.

    It draws the same random numbers, and can be pickled if the pipeline can. Steps that the kernel
    does not know run as they are written.

    Args:
        transform: A `Compose` of torchvision's v1 or v2, an `nn.Sequential`, or a single step.

    Raises:
        ModuleNotFoundError: If the extra `vision` is not installed.
        TypeError: If `transform` cannot be called.
    """
    if not callable(transform):
        raise TypeError(
            f"fuse() takes a transform, such as Compose([...]); got a {type(transform).__name__}"
        )
    installed.require_vision()
    load_kernel()
    return transform if isinstance(transform, Fused) else Fused(transform)
