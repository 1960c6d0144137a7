"""Folders to documents: every file is loaded whole, or named with the reason."""

from typing import TYPE_CHECKING

from cagserver.documents.selection import FolderGone, Limits, Selection

__all__ = ["FolderGone", "Limits", "Selection", "read"]

if TYPE_CHECKING:
    from cagserver.documents.reader import read
else:

    def __getattr__(name: str) -> object:
        """The converter's process has no use for the reader, whose imports would slow its start."""
        if name != "read":
            raise AttributeError(name)
        from cagserver.documents.reader import read

        return read
