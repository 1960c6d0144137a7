import shutil
import threading
from contextlib import suppress

import pytest

from cagserver.engines.protocol import Warmth
from cagserver.keys import key_hash
from support.scripted import ScriptedEngine
from support.servers import eventually, write_tenants

ROTATED = {"a": {"keys": [key_hash("new")]}, "b": {}}


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("is_blocked", [True, False])
def test_a_key_is_revoked_whatever_became_of_the_state_folder(serve, tmp_path, watch, is_blocked):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server = serve(watch=watch, settle_seconds=0.1, state_dir=tmp_path / "volume" / "state")
    volume = tmp_path / "volume"

    def is_lost():
        """The server may make the folder again at any moment."""
        shutil.rmtree(volume, ignore_errors=True)
        if is_blocked:  # as permissions do not bind root
            with suppress(IsADirectoryError):
                volume.touch()
        return not volume.is_dir()

    eventually(is_lost)
    write_tenants(tmp_path, ROTATED)
    if not watch:
        server.reload()
    eventually(lambda: server.ask("?", key="key-a").status_code == 401)
    assert server.ask("?", key="new").status_code == 200
    if is_blocked:
        assert any("Cannot write to" in warning for warning in server.status()["warnings"])
        volume.unlink()
    eventually((server.state / "served-tenants").exists)


@pytest.mark.parametrize("tenants", [ROTATED, {"b": {}}])
def test_a_running_stream_ends_with_its_key(serve, tmp_path, tenants):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server, go_on = serve(), threading.Event()
    server.engine.script = lambda call: ["Early ", go_on, "secret."]
    with server.stream("?", {"Authorization": "Bearer key-a"}) as stream:
        lines = stream.iter_lines()
        next(line for line in lines if "Early" in line)
        write_tenants(tmp_path, tenants)
        server.reload()
        go_on.set()
        rest = "".join(lines)
    assert ("invalid_api_key" in rest, "secret" in rest, "[DONE]" in rest) == (True, False, False)
    eventually(lambda: not server.engine.running)


def test_a_keyless_stream_ends_once_a_key_is_needed(serve, tmp_path):
    server, go_on = serve(), threading.Event()
    server.engine.script = lambda call: ["Early ", go_on, "secret."]
    with server.stream("?") as stream:
        lines = stream.iter_lines()
        next(line for line in lines if "Early" in line)
        (tmp_path / "cag.toml").write_text('api_key = "key"')
        server.reload()
        go_on.set()
        assert "secret" not in "".join(lines)


def test_settings_that_could_not_be_read_are_read_again(serve, tmp_path, monkeypatch):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server = serve(watch=True, settle_seconds=0.1)
    with monkeypatch.context() as broken:
        broken.setattr("support.servers.load_settings", lambda flags: 1 / 0)
        write_tenants(tmp_path, ROTATED)
        assert "last good settings" in eventually(lambda: server.status()["warnings"])[0]
    eventually(lambda: server.ask("?", key="key-a").status_code == 401)
    assert server.status()["warnings"] == []


def test_a_key_that_is_revoked_during_the_start_is_refused(serve, tmp_path, monkeypatch):
    async def warm(*args, **options):
        write_tenants(tmp_path, ROTATED)
        return Warmth(0)

    monkeypatch.setattr(ScriptedEngine, "warm", warm)
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server = serve(watch=True, settle_seconds=0.1)
    eventually(lambda: server.ask("?", key="key-a").status_code == 401)


def test_a_new_key_does_not_open_a_folder_that_was_given_up_a_moment_before(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}})
    server = serve(watch=True, settle_seconds=0.1)
    write_tenants(tmp_path, {"a": {"kb": "not-mounted-yet"}})
    assert "last good corpus" in eventually(lambda: server.status()["warnings"])[0]
    write_tenants(tmp_path, {"a": {"kb": "not-mounted-yet", "keys": [key_hash("new")]}})
    eventually(lambda: server.ask("?", key="new").status_code != 401)
    assert server.ask("?", key="new").status_code == 503
