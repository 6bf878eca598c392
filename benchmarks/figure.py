"""A measured number that remembers each round, so that its spread can be shown."""

import operator
import statistics
from collections.abc import Callable, Iterable, Sequence


class Figure(float):
    """A number with its value in every round. Arithmetic is also done round by round."""

    rounds: tuple[float, ...]

    def __new__(cls, value: float, rounds: Iterable[float] = ()) -> "Figure":
        figure = super().__new__(cls, value)
        figure.rounds = tuple(rounds)
        return figure

    @classmethod
    def median(cls, rounds: Sequence[float]) -> "Figure":
        return cls(statistics.median(rounds), rounds)

    @property
    def spread(self) -> float:
        """Half the distance from the lowest round to the highest, as a share of the figure."""
        return (max(self.rounds) - min(self.rounds)) / 2 / abs(self) if self else 0.0

    def _combined(self, other: float, operation: Callable[[float, float], float]) -> "Figure":
        theirs = other.rounds if isinstance(other, Figure) else [other] * len(self.rounds)
        return Figure(operation(float(self), float(other)), map(operation, self.rounds, theirs))

    def __sub__(self, other: float) -> "Figure":
        return self._combined(other, operator.sub)

    def __mul__(self, other: float) -> "Figure":
        return self._combined(other, operator.mul)

    __rmul__ = __mul__

    def __truediv__(self, other: float) -> "Figure":
        return self._combined(other, _divide)

    def __rtruediv__(self, other: float) -> "Figure":
        return self._combined(other, lambda ours, theirs: _divide(theirs, ours))


def _divide(dividend: float, divisor: float) -> float:
    """A count can be zero in one round and not in the median."""
    return dividend / divisor if divisor else float("inf")
