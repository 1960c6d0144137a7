"""What slow work the server is doing now, for the terminal, the log and the page."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Step:
    label: str
    done: int = 0
    total: int = 0
    """0 when the amount of work is not known."""

    def advance_to(self, done: int, total: int) -> None:
        self.done, self.total = done, total


class Progress:
    def __init__(self) -> None:
        self._steps: list[Step] = []

    @property
    def current(self) -> Step | None:
        """Of several tenants' steps, the one that has run longest."""
        return self._steps[0] if self._steps else None

    @contextmanager
    def step(self, label: str) -> Iterator[Step]:
        log.info("%s", label)
        self._steps.append(step := Step(label))
        try:
            yield step
        finally:
            self._steps.remove(step)
