"""The chats that are saved with an account, over HTTP."""

import time
from types import SimpleNamespace

import pytest

from cagserver.app import chats as saved
from cagserver.app.retention import expiry
from cagserver.keys import key_hash
from cagserver.records import chats as rows
from cagserver.records.backup.restoring import restore
from cagserver.records.backup.saving import save
from support.keys import bearer
from support.provider import TENANTS, write_sign_in
from support.questions import everything


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return None


@pytest.fixture
def clock(monkeypatch):
    """Only expiry's, as tokens and sessions would end too."""
    clock = SimpleNamespace(days=0, monotonic=time.monotonic)
    clock.time = lambda: time.time() + clock.days * 86_400
    monkeypatch.setattr(expiry, "time", clock)
    monkeypatch.setattr(expiry, "_SWEEP_SECONDS", 0)
    return clock


def after_a_sweep(server):
    server.run(server.service.running().expiry.upkeep())
    return everything(server)


class Person:
    def __init__(self, server, provider, name, tenant="handbook"):
        token = provider.token(sub=name, groups=provider.users[name]["groups"])
        self.http, self.headers = server.http, bearer(token) | {"X-Cag-Tenant": tenant}

    def send(self, method, id="", **more):
        path = f"/v1/chats/{id}".rstrip("/")
        return self.http.request(method, path, headers=self.headers, **more)

    def save(self, id, question, text="", revision=1, **more):
        turns = [{"question": question, "text": text} | more]
        return self.send("PUT", id, json={"format": 1, "revision": revision, "turns": turns})

    def titles(self, search=""):
        return [c["title"] for c in self.send("GET", params={"search": search}).json()["chats"]]


def test_a_chat_is_its_owners_alone(office, provider, url):
    keyed = TENANTS["handbook"] | {"keys": [key_hash("key-a")]}
    server = office(TENANTS | {"handbook": keyed}, {"database_url": url})
    eve, ann = Person(server, provider, "eve"), Person(server, provider, "ann")
    odd = {"sources": [{"text": "\0😀", "page": None}]}
    assert eve.save("a", "Lunch\n at one?", "The Café\0 has 5% off.", **odd).status_code == 204
    eve.save("b", "Dinner?")
    for other in (ann, Person(server, provider, "eve", "people")):
        assert (other.titles(), other.send("GET", "a").status_code) == ([], 404)
        assert other.save("a", "Mine?", revision=9).status_code == 204
        other.send("DELETE", "b")
        other.send("DELETE")
    others = [bearer("key-a"), bearer(server.admin_key), Person(server, provider, "ops").headers]
    assert [server.http.get("/v1/chats/a", headers=h).status_code for h in others] == [
        403,
        401,
        403,
    ]

    assert eve.send("GET", "a").json()["turns"][0]["sources"] == odd["sources"]
    searches = {"": 2, "CAFE lunch": 1, "cafe dinner": 0, "%": 1, "_": 0, "sources": 0, "\0": 2}
    assert {words: len(eve.titles(words)) for words in searches} == searches
    assert [eve.save("a", f"R{n}", revision=n).status_code for n in (3, 3, 2)] == [204, 409, 409]
    assert eve.titles() == ["R3", "Dinner?"]
    eve.send("DELETE", "a")
    assert eve.titles() == ["Dinner?"]


def test_chats_are_backed_up_and_end_with_their_tenant(office, provider, url, tmp_path):
    server, file = office(flags={"database_url": url}), tmp_path / "backup"
    stays, goes = (Person(server, provider, "eve", tenant) for tenant in TENANTS)
    stays.save("a", "Leave?")
    goes.save("a", "Zebra pay?")
    save(file, server.service.state, url)
    stays.send("DELETE")
    for tenants in ({"handbook": TENANTS["handbook"]}, TENANTS):
        write_sign_in(tmp_path, provider, tenants)
        server.reload()
        server.admin("purge", {"tenant": [*TENANTS][1]})
    assert not [path for path, data in server.stored().items() if b"ebra pay" in data]
    assert (stays.titles(), goes.titles()) == ([], [])
    restore(file, server.service.state, url, TENANTS, overwrite=False)
    assert (stays.titles(), goes.titles()) == (["Leave?"], [])


def test_what_is_saved_is_bounded(office, provider, tmp_path, monkeypatch):
    server = office(TENANTS | {"": {"cache_never": ["passport"]}})
    ann = Person(server, provider, "ann")
    monkeypatch.setattr(rows, "MOST_CHATS", 3)
    monkeypatch.setattr(rows, "MOST_BYTES", 2000)
    for name in "abcd":
        ann.save(name, name)
    assert ann.titles() == ["d", "c", "b"]
    ann.save("b", "b", "x" * 1850, revision=2)
    assert ann.titles() == ["b", "d"]
    refused = [
        ann.save("e", "e", "x" * saved.LARGEST_CHAT),
        ann.save("e", "My passport?"),
        ann.save("E!", "e"),
        ann.save("e", "e", revision=1 << 31),
        ann.send("PUT", "e", json={"format": 1, "revision": 1, "turns": []}),
    ]
    assert [reply.status_code for reply in refused] == [413, 403, 400, 400, 400]

    write_sign_in(tmp_path, provider, TENANTS | {"": {"record_days": 0}})
    server.reload()
    assert (ann.titles(), ann.save("e", "e").status_code) == ([], 403)


@pytest.mark.parametrize("setting", ["record_days", "chat_days"])
def test_chats_expire_but_not_by_a_setting_that_was_cut_off(
    office, provider, tmp_path, clock, setting
):
    def is_stored(**days):
        write_sign_in(tmp_path, provider, TENANTS | {"": days})
        server.reload()
        return "Leave?" in after_a_sweep(server)

    server = office(TENANTS | {"": {setting: 365}})
    ann = Person(server, provider, "ann")
    ann.save("a", "Leave?")
    clock.days = 100
    assert is_stored(**{setting: 365}) and ann.titles() == ["Leave?"]
    assert is_stored() and (ann.titles(), ann.send("GET", "a").status_code) == ([], 404)
    clock.days += 6
    assert is_stored()
    assert [f"{setting} = 365" in each for each in server.status()["warnings"]] == [True] * 2
    assert is_stored(**{setting: 365}) and ann.titles() == ["Leave?"]
    assert not is_stored(**{setting: 99})


def test_a_removal_hides_chats_and_lengthens_the_time_of_no_record(
    office, provider, tmp_path, clock
):
    def configure(tenants):
        write_sign_in(tmp_path, provider, tenants | {"": {"chat_days": 1, "record_days": 3}})
        server.reload()

    server, others = office(), {"handbook": TENANTS["handbook"]}
    configure(TENANTS)
    eve = Person(server, provider, "eve", "people")
    eve.save("a", "Zebra pay?")
    assert server.ask("Okapi pay?", headers=eve.headers).is_success
    configure(others)
    assert "saved chats are erased on" in server.status()["warnings"][0]
    configure(TENANTS)
    assert eve.titles() == ["Zebra pay?"]
    configure(others)
    configure(others | {"people": TENANTS["people"] | {"groups": ["hr", "newcomers"]}})
    assert eve.titles() == []
    configure(others)
    for clock.days, left in [(0, [True, True]), (2, [False, True]), (4, [False, False])]:
        stored = after_a_sweep(server)
        assert [word in stored for word in ("Zebra", "Okapi")] == left
