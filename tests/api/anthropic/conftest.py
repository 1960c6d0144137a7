import pytest

from support.judging import agreeing_engine
from support.keys import entry, write_keys
from support.messages import client
from support.servers import InProcess, write_files

DOCUMENTS = {
    "leave.md": "# Leave 🌴\n\n## Vacation\n\nEmployees get 25 days of paid vacation per year.\n\n"
    "## Sickness\n\nEmployees get ten paid sick days per year.\n",
    "trips/travel.md": "# Travel\n\nBook early. The hotel limit is $180 per night.\n",
}


def _start(folder, **settings):
    write_files(folder / "kb", DOCUMENTS)
    slow = entry("slow", rate="1/hour")
    write_keys(folder, entry("staff"), entry("site", role="public", rate="1000/minute"), slow)
    return InProcess(folder, agreeing_engine(), **settings)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    server = _start(tmp_path_factory.mktemp("plain"), max_body_bytes=200_000)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def grounded(tmp_path_factory):
    server = _start(tmp_path_factory.mktemp("grounded"), grounding="on")
    yield server
    server.stop()


@pytest.fixture
def server(shared):
    """With nothing cached, and the usual script."""
    script = shared.engine.script
    assert shared.admin("purge", {}).status_code == 200
    shared.engine.calls.clear()
    yield shared
    shared.engine.script = script


@pytest.fixture
def sdk(server):
    with client(server, "staff") as sdk:
        yield sdk
