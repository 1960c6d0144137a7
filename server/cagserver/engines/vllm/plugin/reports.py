"""Which attention each of vLLM's processes runs, as a metric on its `/metrics`.

Only workers know, and only the API's process answers. So they write files in Prometheus's format
for several processes, and it collects them.
"""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from typing import Literal

from prometheus_client import REGISTRY
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

METRIC = "cagserver_attention_info"
FOLDER_VARIABLE = "CAGSERVER_ATTENTION_REPORTS"

State = Literal["loaded", "shared", "stock", "failed"]
"""Of the plugin, and then of layers. The reason of `loaded` holds if no layer reports."""


def serve() -> None:
    if FOLDER_VARIABLE not in os.environ:
        os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="cag-attention-")
        atexit.register(shutil.rmtree, os.environ[FOLDER_VARIABLE], ignore_errors=True)
    Path(os.environ[FOLDER_VARIABLE]).mkdir(exist_ok=True)
    MultiProcessCollector(REGISTRY, os.environ[FOLDER_VARIABLE])


def publish(state: State, reason: str = "") -> None:
    # A vLLM with several API processes collects from a folder of its own.
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ[FOLDER_VARIABLE]
    file = MmapedDict(str(Path(folder, f"gauge_max_cagserver{os.getpid()}.db")))
    key = mmap_key(METRIC, METRIC, ["state", "reason"], [state, reason], "The attention in use.")
    file.write_value(key, 1, 0)
    file.close()
