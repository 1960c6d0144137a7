import shutil
from contextlib import contextmanager

import pytest

PATIENCE_MS = 30_000


@contextmanager
def playwright():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    api.expect.set_options(timeout=PATIENCE_MS)
    with api.sync_playwright() as driver:
        yield driver


def launch_chromium(driver):
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    return driver.chromium.launch(executable_path=path, args=flags)
