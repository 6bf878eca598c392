"""The oldest version of each framework that its integration is tested with."""

import importlib
import re

from pinlane.errors import PinlaneError

OLDEST = {
    "accelerate": "1.13.0",
    "lightning": "2.5.5",
    "pytorch_lightning": "2.5.5",
    "transformers": "5.17.0",
}


def is_supported(package: str) -> bool:
    """Return whether the installed version of this package is new enough."""
    return _numbers(importlib.import_module(package).__version__) >= _numbers(OLDEST[package])


def require(package: str) -> None:
    """Refuse an older version: the integrations rely on a framework's private steps."""
    if not is_supported(package):
        raise PinlaneError(
            f"pinlane's integration needs {package} {OLDEST[package]} or newer, and "
            f"{importlib.import_module(package).__version__} is installed, with which a resumed "
            f'run could lose or repeat samples. Run: pip install "{package}>={OLDEST[package]}"'
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
