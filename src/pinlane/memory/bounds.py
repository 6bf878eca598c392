"""Where each of our allocations and registrations begins and ends.

A driver refuses a copy that spans two, even when they are neighbours, and `is_pinned_ptr` cannot
tell. So whoever pins memory lists it here, and strikes it out when it unpins it.
"""

from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.system.ranges import Ranges

_tables: dict[AcceleratorHooks, Ranges] = {}


def bounds(hooks: AcceleratorHooks) -> Ranges:
    """Return the address ranges that pinlane has pinned for this accelerator."""
    return _tables.get(hooks) or _tables.setdefault(hooks, Ranges())
