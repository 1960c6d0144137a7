import pytest

from cagserver.app.startup import _claim_kv_folder
from cagserver.settings import load_settings
from cagserver.state import State
from support.servers import write_files, write_tenants


@pytest.mark.parametrize(
    ("engine", "flags", "kept"),
    [
        ("embedded", {}, ["embedded"]),
        ("vllm", {}, ["vllm"]),
        ("embedded", {"kv_disk_bytes": 0}, []),
        ("vllm", {"vllm_url": "http://127.0.0.1:1"}, []),
    ],
)
def test_kv_that_no_engine_looks_after_is_erased(tmp_path, engine, flags, kept):
    write_files(tmp_path, {"kv/embedded/a": "KV", "kv/vllm/a": "KV"})
    write_tenants(tmp_path, {})
    settings = load_settings(flags | {"config": tmp_path / "cag.toml"})
    folder = _claim_kv_folder(engine, settings, State(tmp_path))
    assert [each.name for each in (tmp_path / "kv").iterdir()] == kept
    assert folder == (tmp_path / "kv" / engine if kept else None)
