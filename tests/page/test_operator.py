"""The page's operator view."""

import re
import shutil
import time

from cagserver.cache.semantic.shadow import Saving, WouldBeHit
from support.page import MARKUP, button, enter_key, expect, operate
from support.servers import eventually, write_files, write_tenants


def test_the_admin_key_is_checked_and_kept_for_the_tab_only(visit, serve):
    server = serve()
    page = visit(server, "#operator")
    enter_key(page, "Admin key", "key-wrong")
    expect(page.get_by_role("alert")).to_contain_text("not accepted")
    enter_key(page, "Admin key", server.admin_key)
    expect(page.locator(".title .badge")).to_have_text("Ready")
    page.reload()
    expect(page.locator(".title .badge")).to_have_text("Ready")
    assert page.evaluate("localStorage.length + document.cookie.length") == 0
    button(page, "Forget the admin key").click()
    expect(page.get_by_label("Admin key", exact=True)).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_the_operator_sees_traffic_questions_and_faults(visit, serve, monkeypatch):
    server = serve()
    for question in (MARKUP, MARKUP, MARKUP, "Hotel?"):
        server.ask(question)

    async def one_pair(tenant, limit):
        return [WouldBeHit("Days off?", "25.", "Vacation days?", MARKUP, 7, 2.0, time.time())]

    async def one_saving(tenant):
        return [Saving(7, 2.0)]

    monkeypatch.setattr(server.service.parts.caches.shadow, "latest", one_pair)
    monkeypatch.setattr(server.service.parts.caches.shadow, "savings", one_saving)
    page = operate(visit, server)
    expect(page.locator(".figures")).to_contain_text("50%2 of 4 answers")
    expect(page.locator(".chart .miss")).to_have_count(2)
    hits, misses = (page.locator(f".chart .{cache} path") for cache in ("exact", "miss"))
    assert hits.last.bounding_box()["x"] < misses.last.bounding_box()["x"]
    expect(page.locator(".asked li")).to_have_text([f"{MARKUP}3", "Hotel?1"])
    expect(page.locator(".pair h3")).to_have_text(["Days off?", "Vacation days?"])
    expect(page.locator(".pair .verbatim")).to_have_text(["25.", MARKUP])
    expect(page.locator("tbody .badge")).to_have_text("Warm")

    server.engine.cold_reason = "Prefix caching is off."
    expect(page.locator("tbody .badge")).to_have_text("Cold")
    expect(page.locator(".warnings")).to_contain_text("Prefix caching is off.")
    server.stop()
    expect(page.locator(".title .badge")).to_have_text("Unreachable")


def test_a_reload_shows_its_progress_and_its_outcome(visit, serve, kb):
    server = serve()
    page = operate(visit, server)
    write_files(kb, {"new.md": "News."})
    server.engine.may_warm.clear()
    button(page, "Reload").click()
    eventually(lambda: len(server.engine.warmed) == 2)
    expect(page.get_by_role("progressbar", name=server.status()["step"]["label"])).to_be_visible()
    server.engine.may_warm.set()
    expect(page.locator(".outcome")).to_contain_text("Added new.md.")
    expect(page.get_by_role("progressbar")).to_have_count(0)

    button(page, "Prefill again").click()
    button(page, "Prefill").click()
    expect(page.locator(".outcome")).to_have_text(re.compile(r"^Reloaded in [^A-Z]+Prefilled"))
    assert server.engine.warmed[-1][1] is True

    shutil.rmtree(kb)
    button(page, "Reload").click()
    expect(page.locator(".outcome .bad")).to_contain_text(kb.name)
    expect(page.locator("tbody .badge")).to_have_text("Not serving")


def test_a_purge_asks_first_and_spares_the_other_tenants(visit, serve, tmp_path):
    write_tenants(tmp_path, {f"t{n}": {} for n in range(100)})
    server = serve()
    for key, question in [("t7", "One?"), ("t7", "Two?"), ("t7", "Two?"), ("t8", "One?")]:
        server.ask(question, key=f"key-{key}")
    page = operate(visit, server)
    expect(page.locator(".table-foot")).to_contain_text("10 of 100")
    button(page, "Purge").click()
    button(page, "Cancel").click()

    page.get_by_role("combobox", name="Tenant").select_option("t7")
    expect(page.locator("tbody b")).to_have_text(["t7"])
    expect(page.locator(".asked bdi")).to_have_text(["Two?", "One?"])
    confirm = button(page.get_by_role("dialog"), "Purge")
    button(page, "Purge this question").first.click()
    confirm.click()
    expect(page.locator(".asked bdi")).to_have_text(["One?"])
    button(page, "Purge").click()
    confirm.click()
    expect(page.locator(".asked bdi")).to_have_count(0)
    expect(page.locator(".outcome")).to_have_text("Purged 1 cached answer.")
    assert [server.cache("One?", key=key) for key in ("key-t7", "key-t8")] == ["miss", "exact"]
