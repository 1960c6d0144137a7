"""What a further row costs a step on this machine, and so which drafts pay."""

import math
from collections.abc import Sequence
from itertools import accumulate


class StepCosts:
    """A step waits for memory until it has so many rows that their arithmetic takes longer.

    That point is from 4 rows to over 100, by model and machine, so it is measured. Only the best
    times count, as other work can only slow a step down.
    """

    def __init__(self) -> None:
        self._step_seconds = self._row_seconds = math.inf
        self.free_rows = 1.0

    def note(self, rows: int, seconds: float) -> None:
        self._step_seconds = min(self._step_seconds, seconds)
        self._row_seconds = min(self._row_seconds, seconds / rows)
        self.free_rows = self._step_seconds / self._row_seconds

    def least_chance(self, rows: int) -> float:
        """No draft that is less likely pays for joining these rows."""
        return (rows / self._cost(rows)) ** 2

    def paying_drafts(self, chances: Sequence[float], rows: int, requests: int) -> int:
        """How many give the most tokens a second, if so many requests all draft alike."""
        rates = [
            (rows + requests * gain) / self._cost(rows + requests * count)
            for count, gain in enumerate(accumulate(chances, initial=0.0))
        ]
        return rates.index(max(rates))

    def _cost(self, rows: int) -> float:
        return math.hypot(self.free_rows, rows)
