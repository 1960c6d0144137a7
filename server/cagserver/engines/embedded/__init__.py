"""An engine inside the server's process, which reads a shared prefix once for the whole batch."""

from typing import TYPE_CHECKING

from cagserver.engines.embedded.budget import kv_budget_bytes, prefix_room

if TYPE_CHECKING:
    from cagserver.engines.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine", "kv_budget_bytes", "prefix_room"]


def __getattr__(name: str) -> object:
    # The engine brings torch with it, which an estimate of memory should not wait for.
    if name == "EmbeddedEngine":
        from cagserver.engines.embedded.engine import EmbeddedEngine

        return EmbeddedEngine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
