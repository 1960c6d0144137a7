import pytest

from support.judging import agreeing_engine
from support.keys import entry
from support.scripted import pieces
from support.servers import InProcess, write_files

DOCUMENTS = {
    "kb/travel.md": "# Travel\n\nThe hotel limit is $180 per night.\n",
    "kb/hr/leave.md": "# Leave\n\nEmployees get 25 days of paid vacation per year.\n",
    "kb/hr/año 50% #1?.md": "# Año\n\nLa oficina cierra en agosto.\n",
    "kb/prices.md": "".join(f"Part {n} costs ${n}9.\n" for n in range(30)),
    "kb/.secret.md": "Hidden.",
    "other/pay.md": "# Pay\n\nThe bonus is $7,000.\n",
}


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    """Two tenants, with grounding on."""
    folder = write_files(tmp_path_factory.mktemp("mcp"), DOCUMENTS)
    keys = [
        entry("staff", name="staff"),
        entry("site", role="public", rate="1000/minute", origins=["https://shop.example"]),
        entry("slow", rate="2/hour"),
    ]
    (folder / "cag.toml").write_text(
        f"[tenants.a]\nkb = 'kb'\ncache_headers = ['X-User']\nkeys = [{', '.join(keys)}]\n"
        f"[tenants.b]\nkb = 'other'\nkeys = [{entry('other')}]"
    )
    server = InProcess(folder, agreeing_engine(), grounding="on")
    yield server
    server.stop()


@pytest.fixture
def server(running):
    running.engine.script = lambda call: pieces("The hotel limit is $180 per night.")
    return running
