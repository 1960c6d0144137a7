"""What one tenant reads, and how much of it."""

from dataclasses import dataclass
from pathlib import Path

from cagserver.errors import Unavailable


@dataclass(frozen=True)
class Selection:
    folders: tuple[Path, ...]
    """With more than one, each path begins with its folder's name."""
    include: tuple[str, ...] = ()
    """Patterns as in .gitignore. Empty means every file."""
    exclude: tuple[str, ...] = ()
    never: tuple[Path, ...] = ()
    """Files and folders that are not documents, by whatever link they are reached."""


@dataclass(frozen=True)
class Limits:
    max_file_bytes: int = 100 * 2**20
    max_unpacked_bytes: int = 500 * 2**20
    max_files: int = 50_000
    convert_seconds: float = 60


class FolderGone(Unavailable):
    """One of a selection's own folders is missing or cannot be listed."""
