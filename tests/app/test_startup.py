import pytest

from cagserver.app.choice import Choice
from cagserver.app.kv_dtype import KvDtype
from cagserver.app.startup import start_runtime
from cagserver.engines.embedded.engine import EmbeddedEngine
from cagserver.engines.vllm.engine import VllmEngine
from cagserver.state import State
from cagserver.tasks.progress import Progress
from support.model import TINY_MODEL
from support.servers import write_files


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ({"engine": "embedded"}, ["embedded"]),
        ({"engine": "vllm"}, ["vllm"]),
        ({"engine": "embedded", "kv_disk_bytes": 0}, []),
        ({"vllm_url": "http://127.0.0.1:1"}, []),
    ],
)
async def test_kv_that_no_engine_looks_after_is_erased(
    settings_with, tmp_path, monkeypatch, flags, kept
):
    given = []

    async def connect(*arguments):
        given.append(arguments[-1].offload_folder)

    monkeypatch.setattr(VllmEngine, "start", connect)
    monkeypatch.setattr(VllmEngine, "attach", connect)
    monkeypatch.setattr(EmbeddedEngine, "load", lambda _, **k: given.append(k["snapshot_folder"]))
    write_files(tmp_path, {"kv/embedded/a": "KV", "kv/vllm/a": "KV"})
    settings = settings_with(model=TINY_MODEL, embedder="off", **flags)
    await start_runtime(Choice.make(settings), KvDtype(), settings, State(tmp_path), Progress())
    assert [each.name for each in (tmp_path / "kv").iterdir()] == kept
    assert given == [tmp_path / "kv" / kept[0] if kept else None]
