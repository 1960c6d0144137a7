"""Folders to documents: every file is loaded whole, or named with the reason."""

from cagserver.documents.selection import FolderGone, Limits, Selection

__all__ = ["FolderGone", "Limits", "Selection"]
