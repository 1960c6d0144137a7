"""The page's operator view."""

import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cagserver.cache.semantic.shadow import Saving, WouldBeHit
from support.page import MARKUP, assert_accessible, button, enter_key, expect, go, operate, region
from support.servers import eventually, write_files, write_tenants


def state(page):
    return page.locator(".title .badge")


def tenant_states(page):
    return region(page, "Tenants").locator(".badge")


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
    assert server.admin_key not in page.evaluate("JSON.stringify(sessionStorage)")


def test_the_operator_sees_traffic_and_questions(visit, serve, monkeypatch):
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
    expect(page.locator(".asked tbody tr")).to_have_text([f"{MARKUP}3", "Hotel?1"])
    expect(page.locator(".pair h3")).to_have_text(["Days off?", "Vacation days?"])
    expect(page.locator(".pair .verbatim")).to_have_text(["25.", MARKUP])
    expect(region(page, "Shadow report").locator(".card-body > p")).to_contain_text(
        ["The mode is off.", "In the last 24 h it would have served 1 answer"]
    )
    expect(tenant_states(page)).to_have_text("In memory")
    assert not re.search("KV tokens|corpora|[Pp]refill", page.locator(".sheet").inner_text())

    server.stop()
    expect(state(page)).to_have_text("Unreachable")


def test_a_frozen_server_is_not_called_ready(visit, serve):
    server, thawed = serve(), threading.Event()
    page = operate(visit, server)

    async def freeze():
        thawed.wait(60)

    page.evaluate("{ const wait = AbortSignal.timeout; AbortSignal.timeout = () => wait(1000); }")
    with ThreadPoolExecutor() as pool:
        pool.submit(server.run, freeze())
        try:
            expect(state(page)).to_have_text("Not answering")
            expect(page.locator(".notice.bad").first).to_contain_text("its last report, from")
        finally:
            thawed.set()
    expect(state(page)).to_have_text("Ready")


def test_reports_do_not_claim_to_be_empty_while_redis_is_down(visit, serve, redis):
    server = serve(redis_url=redis.url)
    server.ask("Hotel?")
    page = operate(visit, server)
    expect(page.locator(".asked bdi")).to_have_text(["Hotel?"])
    redis.stop()
    for report in ("Most asked", "Shadow report"):
        expect(region(page, report).locator(".bad")).to_contain_text("cannot be told")
    redis.start()
    expect(region(page, "Most asked")).to_contain_text("no question yet")


def test_a_tenant_that_is_down_comes_first_in_red(visit, serve, kb, tmp_path):
    write_files(kb, {f"{number}.doc": "Old." for number in range(7)})
    write_tenants(tmp_path, {"acme": {}, "zeta": {"kb": "missing", "record_days": 0}})
    server = serve()
    for key in ("key-zeta", "key-zeta", "key-zeta", "key-acme"):
        server.ask("Hotel?", key=key)
    page = operate(visit, server)
    expect(page.locator(".title .bad")).to_have_text("1 tenant down")
    expect(page.locator(".warnings .notice").first).to_have_class("notice bad")
    expect(tenant_states(page)).to_have_text(["Down", "In memory"])
    page.get_by_text("3 more warnings").press("Enter")
    expect(page.locator(".warnings .notice")).to_have_count(8)
    expect(page.locator(".entries li")).to_have_count(1)
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        assert_accessible(page)

    page.get_by_role("combobox", name="Tenant").select_option("zeta")
    expect(region(page, "Not answered").locator("tbody td")).to_contain_text(["(503)", "3", ":"])
    expect(region(page, "Tenants")).to_contain_text("3 refused")
    expect(page.get_by_text("Questions are not recorded")).to_be_visible()
    expect(region(page, "Shadow report").locator("p")).to_contain_text("The mode is off.")

    go(page, "Chat")
    enter_key(page, "API key", "key-zeta")
    expect(page.locator(".gate h1")).to_have_text("Questions cannot be answered")
    expect(page.locator(".gate code")).to_have_text("cag status")


def test_a_reload_after_the_watcher_tells_of_its_change(visit, serve, kb):
    write_files(kb, {f"{number}.doc": "Old." for number in range(6)})
    page = operate(visit, serve(watch=True, settle_seconds=0.1))
    (kb / "travel.md").write_bytes(bytes(range(256)))
    latest = region(page, "Changes").locator("tbody tr").first
    expect(latest).to_have_text(re.compile(r"^Not loaded: travel.md.*Noticed automatically.*\d:\d"))
    button(page, "Reload").click()
    outcome = page.locator(".outcome")
    expect(outcome).to_contain_text(re.compile("Already up to date.*automatically.*travel.md"))
    expect(outcome).not_to_contain_text(re.compile(r"Removed|\.doc"))


def test_any_question_can_be_purged_by_itself(visit, serve):
    server = serve()
    for number in range(12):
        server.ask(f"Room {number}?")
    page = operate(visit, server)
    asked, log = region(page, "Most asked"), region(page, "Log")

    def purge(control, left):
        control.press("Enter")
        button(page.get_by_role("dialog"), "Purge").press("Enter")
        expect(log.locator("li")).to_have_count(left)

    button(page, "Most asked").press("Enter")
    expect(asked).to_be_focused()
    button(asked, "Show more").press("Enter")
    purge(button(asked, "Purge this question").nth(11), 11)
    purge(button(log, "Purge this question").nth(5), 10)
    wording = log.locator("h3").first.inner_text()
    expect(asked.locator(".table-foot")).to_be_hidden()
    asked.get_by_role("searchbox").fill(wording)
    purge(button(asked, "Purge as typed"), 9)
    assert server.cache(wording) == "miss"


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

    button(page, "Rebuild memory").click()
    button(page, "Rebuild").click()
    expect(page.locator(".outcome")).to_have_text(re.compile(r"^Reloaded in [^A-Z]+The model read"))
    assert server.engine.warmed[-1][1] is True

    shutil.rmtree(kb)
    button(page, "Reload").click()
    expect(page.locator(".outcome .bad")).to_contain_text(kb.name)
    expect(tenant_states(page)).to_have_text("Down")


def test_a_purge_asks_first_and_spares_the_other_tenants(visit, serve, tmp_path):
    write_tenants(tmp_path, {f"t{n}": {} for n in range(100)})
    server = serve()
    for key, question in [("t7", "One?"), ("t7", "Two?"), ("t7", "Two?"), ("t8", "One?")]:
        server.ask(question, key=f"key-{key}")
    page = operate(visit, server)
    expect(region(page, "Tenants")).to_contain_text("10 of 100")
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
