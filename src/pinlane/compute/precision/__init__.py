"""Choose, explain and measure the precision in which torch computes float32 operators."""

from pinlane.compute.precision.layers import Explanation
from pinlane.compute.precision.measure import Measurement, Probe, probe
from pinlane.compute.precision.scopes import explain, get, scope

__all__ = ["Explanation", "Measurement", "Probe", "explain", "get", "probe", "scope"]
