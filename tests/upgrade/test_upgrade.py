"""What release 0.2.0 stored, run through today's server. `make.py` says how it was made."""

import json
import shutil
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from redis import Redis as RedisClient
from safetensors import safe_open
from safetensors.numpy import load_file
from typer.main import get_command

from cagserver.cli import app
from cagserver.engines.vllm.offload import Offload
from cagserver.errors import CagError
from cagserver.settings import Settings
from support.keys import bearer
from support.model import load_tokenizer
from support.servers import eventually
from upgrade import deployment


def unpack(folder):
    shutil.unpack_archive(Path(__file__).with_name("0.2.0.zip"), folder)
    return folder


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    """As 0.2.0 left it. No server runs here."""
    return unpack(tmp_path_factory.mktemp("before"))


@pytest.fixture(scope="module")
def released(before):
    return json.loads((before / "released.json").read_text())


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """While it was stopped, globex lost a document and initech was removed."""
    folder = unpack(tmp_path_factory.mktemp("upgraded"))
    deployment.write_model(folder / "model")
    (folder / "globex/merger.html").unlink()
    config = folder / "cag.toml"
    config.write_text(config.read_text().partition("[tenants.initech]")[0])
    server = deployment.start(folder)
    try:
        eventually(lambda: deployment.has_vectors(server), 120)
        server.at_start = server.stored()
        yield server
    finally:
        server.stop()


def holding(word, files):
    return [path.name for path, content in files.items() if word.encode() in content]


def files_in(state):
    return {path: path.read_bytes() for path in state.rglob("*") if path.is_file()}


def snapshot_with(word, state):
    """The file of the embedded engine's KV whose tokens spell it, if there is one."""
    paths = state.glob("kv/embedded/*")
    found = [p for p in paths if word in load_tokenizer().decode(load_file(p)["tokens"].tolist())]
    assert len(found) <= 1
    return found[0] if found else None


def embedded_passages(state, tenant):
    with closing(sqlite3.connect(state / "tenants" / tenant / "vectors.sqlite")) as db:
        return set(db.execute("SELECT passage FROM vectors"))


def test_keys_and_settings_apply_as_they_did(upgraded, before):
    assert upgraded.admin_key == (before / ".cag/admin.key").read_text()
    status = upgraded.status()
    assert ([tenant["name"] for tenant in status["tenants"]], status["warnings"]) == (
        ["acme", "globex"],
        [],
    )
    statuses = [
        upgraded.http.get(f"/v1/documents/{path}", headers=bearer(f"key-{tenant}")).status_code
        for tenant, path in [
            ("acme", "expenses.html"),
            ("acme", "drafts/plan.md"),
            ("globex", "expenses.html"),
            ("initech", "leave.md"),
        ]
    ]
    assert statuses == [200, 404, 404, 401]
    assert deployment.ask(upgraded, "globex", "My salary?").headers["x-cag-cache"] == "bypass"


@pytest.mark.parametrize("word", ["xylophonist", "Zorvath", "Quuxville"])
def test_nothing_is_left_of_a_question_a_deleted_document_or_a_tenant(upgraded, before, word):
    assert holding(word, files_in(before / ".cag"))
    assert holding(word, upgraded.at_start) == []


@pytest.mark.parametrize("word", ["Zorvath", "Quuxville"])
def test_nor_of_their_kv(upgraded, before, word):
    assert snapshot_with(word, before / ".cag")
    assert snapshot_with(word, upgraded.state) is None


def test_nor_of_their_vectors_or_the_other_engines_kv(upgraded, before):
    acme, globex = (embedded_passages(before / ".cag", name) for name in ("acme", "globex"))
    assert globex - acme
    assert not (globex - acme) & embedded_passages(upgraded.state, "globex")
    for folder in ("tenants/initech", "kv/vllm"):
        assert (before / ".cag" / folder).exists() and not (upgraded.state / folder).exists()


def test_search_by_meaning_finds_the_right_document(upgraded):
    for query, path in [("holiday allowance", "leave.md"), ("cost of lodging", "expenses.html")]:
        found = upgraded.http.post("/v1/search", json={"query": query}, headers=bearer("key-acme"))
        assert found.json()["passages"][0]["path"] == path


def test_no_old_answer_is_served(upgraded):
    assert deployment.ask(upgraded, "acme").headers["x-cag-cache"] == "miss"


def test_kv_is_reused_in_its_stored_order_and_equals_a_new_prefill(upgraded, before):
    old, new = (snapshot_with("hotel", state) for state in (before / ".cag", upgraded.state))
    with safe_open(old, "np") as file:
        identity = file.metadata()["identity"]
    if all(f"{name} {version(name)} " in identity for name in ("torch", "transformers")):
        assert upgraded.at_start[new] == old.read_bytes()
    upgraded.reload(tenant="acme", fresh=True)
    eventually(new.exists)
    stored, fresh = load_file(old), load_file(new)
    assert stored["tokens"].tolist() == fresh["tokens"].tolist()
    used = np.s_[:, :, : len(stored["tokens"])]
    np.testing.assert_allclose(stored["kv"][used], fresh["kv"][used], atol=1e-2)


def test_every_field_header_and_metric_is_still_there(upgraded, released):
    assert set(released["names"]) - deployment.names_in_replies(upgraded) == set()


def test_every_setting_keeps_its_default(released):
    changed = {"focus_tokens": 150}  # as the changelog says
    now = {name: Settings.model_fields[name].default for name in released["defaults"]}
    assert json.loads(json.dumps(now, default=str)) == released["defaults"] | changed


def test_every_command_keeps_its_options(released):
    for words, options in released["commands"]:
        command = get_command(app)
        for word in words:
            command = command.commands[word]
        assert set(options) <= {o for p in command.params for o in p.opts + p.secondary_opts}


def test_the_state_folder_still_refuses_to_start_without_its_tenants(serve, tmp_path):
    (unpack(tmp_path) / "cag.toml").unlink()
    with pytest.raises(CagError, match="has served tenants"):
        serve()


def test_redis_loses_the_old_keys_and_no_others(serve, tmp_path, redis, released):
    with RedisClient.from_url(redis.url) as client:
        for key, value in released["redis"].items():
            if isinstance(value, str):
                client.set(key, bytes.fromhex(value))
            else:
                client.zadd(key, value)
        assert client.keys("cag:1:acme:answer:*")
        client.set("another program's", "1")
        unpack(tmp_path)
        server = serve(redis_url=redis.url)
        assert client.keys() == [b"another program's"]
    assert holding("xylophonist", server.stored()) == []
    served = [deployment.ask(server, "acme").headers["x-cag-cache"] for _ in range(2)]
    assert served == ["miss", "exact"]


def test_vllms_blocks_are_kept_for_a_served_corpus_alone(tmp_path):
    root = unpack(tmp_path) / ".cag/kv/vllm"
    served = set(root.rglob("acme/*.bin"))
    assert set() < served < set(root.rglob("*.bin"))
    offload = Offload(root, "maker", 1 << 20)
    offload.prepare()
    offload.sweep([("acme", "acme", deployment.VLLM_TOKENS["acme"])], ["acme"])
    assert set(root.rglob("*.bin")) == served
