"""The main flows in Firefox, by Mozilla's own driver. Playwright cannot drive Debian's build."""

import json
import shutil
import subprocess

import pytest

from support.page import answering
from support.servers import eventually, write_files, write_tenants

marionette = pytest.importorskip("marionette_driver.marionette", reason="it is not installed")

ENTER = "\ue007"
PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True, "dom.ipc.processCount": 1}


class Firefox(marionette.Marionette):
    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.execute_script(script, [selector])

    def shows(self, selector, *texts):
        eventually(lambda: self.texts(selector) == [*texts], seconds=60)

    def find(self, selector):
        return self.find_element("css selector", selector)

    def enter_key(self, key):
        self.find(".choice input").click()
        self.find("[type=password]").send_keys(key + ENTER)


@pytest.fixture
def firefox(tmp_path):
    path, profile = shutil.which("firefox-esr") or shutil.which("firefox"), tmp_path / "profile"
    if not path:
        pytest.skip("firefox is not on PATH")
    lines = [f'user_pref("{name}", {json.dumps(value)});' for name, value in PREFERENCES.items()]
    port = write_files(profile, {"user.js": "\n".join(lines)}) / "MarionetteActivePort"
    command = [path, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: port.exists() and port.read_text(), seconds=180)
            driven = Firefox("127.0.0.1", int(port.read_text()))
            driven.start_session({"timeouts": {"implicit": 60_000}})
            driven.set_window_rect(width=1280, height=800)
            yield driven
            driven.delete_session()
        finally:
            process.kill()


def test_asking_reading_reopening_and_signing_out(firefox, serve, tmp_path):
    write_tenants(tmp_path, {"acme": {"brand_name": "Acme", "brand_color": "#c00"}})
    fact = "The hotel limit is $180 per night."
    server = answering(serve(), f"**{fact}**\n\n20*30*40 cm")
    firefox.navigate(server.url)
    firefox.enter_key("key-acme")
    firefox.find("textarea").send_keys("Hotel limit?" + ENTER)
    firefox.shows("[data-state=done] .prose p", fact, "20*30*40 cm")
    firefox.find("button.number").click()
    firefox.shows("dialog mark", fact)
    firefox.execute_script("history.back()")
    firefox.shows("dialog")

    first = firefox.current_window_handle
    firefox.switch_to_window(firefox.open(type="tab")["handle"])
    firefox.navigate(server.url)
    firefox.shows(".brand-name", "Acme")
    firefox.find(".chat-row button").click()
    firefox.shows(".prose strong", fact)
    firefox.find("[title='Forget my key']").click()
    firefox.find("[type=password]")
    firefox.switch_to_window(first)
    firefox.enter_key("key-acme")
    firefox.find("textarea").send_keys("Anew?" + ENTER)
    firefox.shows(".chat-row, .question", "Anew?", "Anew?")
