"""The shared memory through which KV passes between card and disk.

vLLM frees it only when it shuts down in order, and until then it holds the documents' KV.
"""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from cagserver.errors import CagError

SHARED_MEMORY = Path("/dev/shm")
_MOST_BYTES_A_RANK = 32 * 2**30


class Staging:
    """That of one launch. vLLM names its files after `engine_id`, then the rank and the segment."""

    def __init__(self, kv_root: Path) -> None:
        # Not by its path, which is the same in containers that may share the host's /dev/shm.
        folder = kv_root.stat()
        self._server = f"cag-{folder.st_dev:x}-{folder.st_ino:x}"
        # The guardian of a killed server may still be deleting when the next server starts.
        self.engine_id = f"{self._server}-{secrets.token_hex(8)}"
        self.pattern = f"vllm_offload_{self.engine_id}*"

    def erase(self) -> None:
        """Delete the files of this launch and of earlier ones, but not those of other servers."""
        for file in SHARED_MEMORY.glob(f"vllm_offload_{self._server}-*"):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # another user's
                file.unlink()

    def require_private(self) -> None:
        """vLLM makes its files private, but uses any that it finds, and all users see its id."""
        for file in SHARED_MEMORY.glob(self.pattern):
            status = file.lstat()
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                raise CagError(f"Another user can read {file}, meant for KV. Find who made it.")


def bytes_per_rank(ranks: int, spare_memory: int, disk_limit: int) -> int:
    """Each data-parallel rank allocates this much. Its tensor-parallel workers share it."""
    in_all = min(spare_memory // 4, shutil.disk_usage(SHARED_MEMORY).free // 2)
    return min(in_all // ranks, disk_limit, _MOST_BYTES_A_RANK)
