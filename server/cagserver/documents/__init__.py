"""Folders to documents: every file is loaded whole, or named with the reason."""

from cagserver.documents.reader import read
from cagserver.documents.selection import FolderGone, Limits, Selection
from cagserver.documents.walk import snapshot

__all__ = ["FolderGone", "Limits", "Selection", "read", "snapshot"]
