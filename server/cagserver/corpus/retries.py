"""When to try failed work again."""

import time

_PAUSE_SECONDS = (0, 20, 60, 180, 600)
"""After each failure in a row, as a retry may cost a whole prefill. The last repeats."""


class Backoff:
    def __init__(self) -> None:
        self.reset()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def note_failure(self) -> None:
        self._due = time.monotonic() + _PAUSE_SECONDS[: self._failures + 1][-1]
        self._failures += 1

    def reset(self) -> None:
        self._failures, self._due = 0, 0.0
