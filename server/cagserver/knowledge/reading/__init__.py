"""Folders to documents: every file is loaded whole, or named with the reason."""

from cagserver.knowledge.reading.reader import read
from cagserver.knowledge.reading.shelf import FolderGone, Limits, Shelf
from cagserver.knowledge.reading.walk import snapshot

__all__ = ["FolderGone", "Limits", "Shelf", "read", "snapshot"]
