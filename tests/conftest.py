import os

import pytest

from support.browser import launch_chromium, playwright
from support.model import load_template
from support.postgres import Postgres
from support.servers import InProcess, Process, Redis, write_files


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so there a skipped test is a missing install step."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("CAG_") and not name.startswith("CAG_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def template():
    return load_template()


@pytest.fixture
def kb(tmp_path):
    return write_files(
        tmp_path / "kb",
        {
            "leave.md": "# Leave\n\nEmployees get 25 days of paid vacation per year.\n",
            "travel.md": "# Travel\n\nThe hotel limit is $180 per night.\n",
        },
    )


@pytest.fixture
def serve(tmp_path, kb):
    """Starts the real server on a scripted engine, for forcing faults and timing."""
    servers = []

    def start(**settings):
        servers.append(InProcess(tmp_path, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(scope="session")
def live(tmp_path_factory, pytestconfig):
    """`cag serve` on the sample handbook and the real model. Tests must leave it as it is."""
    server = Process(tmp_path_factory.mktemp("live"), pytestconfig.rootpath / "kb")
    yield server.wait_until_ready()
    server.stop()


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright's event loop would be in the way of async tests."""
    with playwright() as driver:
        yield launch_chromium(driver)


@pytest.fixture
def redis(tmp_path):
    server = Redis(tmp_path)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def postgres():
    """Each test takes a `new_database()`, and leaves the server running."""
    server = Postgres()
    yield server
    server.remove()
