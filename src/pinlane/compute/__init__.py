"""Prepare a model for any accelerator, on any machine.

Import the part you need: ``fake``, ``precision``, ``tunable`` or ``sparse``. Importing one changes
nothing in torch, and the rest of pinlane imports none of them.
"""

from pinlane.system import installed as _installed

_installed.require_torch("pinlane.compute")
