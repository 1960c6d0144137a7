"""Sign-in over HTTP. test_sign_in_page.py drives it from a browser."""

import sqlite3
import subprocess
import sys
import threading
import time
import uuid
from contextlib import closing

import httpx2
import pytest
from joserfc import jwt
from joserfc.jwk import OctKey

from cagserver.auth.sign_in.claims import groups_of, is_access_token
from cagserver.errors import CagError
from cagserver.settings import load_settings
from support.keys import bearer
from support.provider import TENANTS, query_of, write_sign_in
from support.scripted import quoting
from support.servers import InProcess, eventually, write_tenants


def send(method, url, **options):
    """Keeps no cookies, and spends no time on certificates for what is plain HTTP."""
    return httpx2.request(method, url, verify=False, trust_env=False, **options)


def cookies_set(reply):
    pairs = [each.split(";")[0] for each in reply.headers.get_list("set-cookie")]
    return {"Cookie": "; ".join(pairs)}


def come_back(server, subject, page=None):
    """Up to the provider's redirect. Gives the callback's query, and the browser's cookie."""
    begun = send("POST", f"{server.url}/auth/sign-in", params={"page": page or f"{server.url}/"})
    allowed = send("POST", begun.json()["url"], data={"sub": subject})
    return query_of(allowed.headers["location"]), cookies_set(begun)


def call_back(server, query, cookie):
    return send("GET", f"{server.url}/auth/callback", params=query, headers=cookie)


def sign_in(server, subject):
    return cookies_set(call_back(server, *come_back(server, subject)))


def session(server, cookie):
    return send("GET", f"{server.url}/auth/session", headers=cookie).json()


def sign_out(server, cookie):
    page = {"page": f"{server.url}/"}
    return send("POST", f"{server.url}/auth/sign-out", params=page, headers=cookie)


def status(server, headers):
    return server.ask("?", headers=headers).status_code


def test_groups_give_tenants_and_roles(office):
    server = office()
    server.engine.script = quoting(r"Code (\w\d)")
    ann, eve, ops = (sign_in(server, who) for who in ("ann", "eve", "ops"))
    handbook, people = ({"X-Cag-Tenant": name} for name in TENANTS)
    assert server.text("?", headers=ann) == "K1"
    assert [server.text("?", headers=eve | each) for each in (handbook, people)] == ["K1", "H1"]
    assert "handbook, people" in server.ask("?", headers=eve).json()["error"]["message"]
    refused = [ann | people, ann | {"X-Cag-Tenant": "none"}, ops, ops | handbook]
    assert [status(server, each) for each in refused] == [403] * 4
    uploads = [
        server.http.delete("/v1/documents/uploads/a.md", headers=each).status_code == 403
        for each in (ann, eve | people, eve | handbook)
    ]
    assert uploads == [True, True, False]
    operating = [server.http.get("/admin/status", headers=each) for each in (eve, ops)]
    assert [reply.status_code for reply in operating] == [403, 200]
    assert operating[1].headers["cache-control"] == "no-store"


def test_colleagues_share_answers_and_no_log_names_them(office, capsys, caplog):
    caplog.set_level("INFO", "cagserver")
    server = office()
    served = [server.cache("Leave?", headers=sign_in(server, who)) for who in ("ann", "bob")]
    assert served == ["miss", "exact"]
    assert "did not sign you in" in session(server, sign_in(server, "nobody"))["failure"]
    assert "no group that has access" in session(server, sign_in(server, "zed"))["failure"]
    assert "@example.com" not in capsys.readouterr().err + caplog.text


def test_without_tenants_groups_stand_at_the_top(office):
    server = office({"": {"groups": "staff"}})
    assert [status(server, each) for each in ({}, sign_in(server, "ann"))] == [401, 200]


def test_a_session_is_no_use_to_another_site(office):
    server = office(flags={"cors_origins": ["https://app.example"]})
    ann = sign_in(server, "ann")
    for foreign in (
        {"Origin": "https://app.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Origin": server.url},
    ):
        assert status(server, ann | foreign) == sign_out(server, ann | foreign).status_code == 403
    proxied = {"Sec-Fetch-Site": "same-origin", "Origin": "https://cag.example"}
    assert [status(server, ann | own) for own in ({"Origin": server.url}, proxied)] == [200, 200]


@pytest.mark.parametrize(
    ("page", "name", "path"),
    [
        ("https://cag.example/", "__Host-cag_session", "/"),
        ("https://intranet.example/handbook/", "cag_session", "/handbook/"),
    ],
)
def test_the_cookie_behind_a_proxy(office, provider, page, name, path):
    server = office()
    reply = call_back(server, *come_back(server, "ann", page))
    assert provider.authorization["redirect_uri"] == page + "auth/callback"
    pair, *marks = reply.headers.get_list("set-cookie")[-1].split("; ")
    assert {"HttpOnly", "Secure", "SameSite=strict", f"Path={path}"} < set(marks)
    token = pair.removeprefix(f"{name}=")
    for each in ("cag_session", "__Host-cag_session"):
        assert status(server, {"Cookie": f"other=1; {each}={token}"}) == (
            200 if each == name else 401
        )
    assert token.encode() not in b"".join(server.stored().values())


def test_sign_out_ends_a_session_and_its_answer_for_good(office, serve):
    server, go_on = office(), threading.Event()
    ann, bob = sign_in(server, "ann"), sign_in(server, "bob")
    server.engine.script = lambda call: ["Early ", go_on, "secret."]
    with server.stream("?", ann) as stream:
        lines = stream.iter_lines()
        next(line for line in lines if "Early" in line)
        sign_out(server, ann)
        go_on.set()
        assert "secret" not in "".join(lines)
    assert [status(server, ann), status(server, bob)] == [401, 200]
    server.stop()
    server = serve()
    assert [status(server, ann), status(server, bob)] == [401, 200]


def test_a_session_expires(office):
    server = office(session_hours=1)
    ann = sign_in(server, "ann")
    (person,) = server.service.sign_in.sessions._known.values()
    assert 3500 < person.expires - time.time() <= 3600
    server.stop()
    with closing(sqlite3.connect(server.state / "records.sqlite")) as records, records:
        records.execute("UPDATE sessions SET expires = expires - 3600")
    server = office()
    assert status(server, ann) == 401
    with closing(sqlite3.connect(server.state / "records.sqlite")) as records:
        assert records.execute("SELECT * FROM sessions").fetchall() == []


@pytest.mark.parametrize("by", ["reload", "restart"])
def test_a_session_ends_for_good_with_its_mapping(office, provider, tmp_path, by):
    server = office()
    cookies = [sign_in(server, who) for who in ("ann", "eve", "ops")]
    without = {"handbook": {"groups": ["staff"]}, "people": {"kb": "hr"}}
    for tenants, admins in [(without, []), (TENANTS, ["it"])]:
        if by == "reload":
            write_sign_in(tmp_path, provider, tenants, admin_groups=admins)
            server.reload()
        else:
            server.stop()
            server = office(tenants, admin_groups=admins)
            server.run(server.service.sign_in.upkeep())
    assert [bool(session(server, each)["person"]) for each in cookies] == [True, False, False]
    assert session(server, sign_in(server, "eve"))["person"]["tenants"] == list(TENANTS)


def test_sessions_end_when_a_start_finds_sign_in_gone(office, tmp_path):
    server = office()
    ann = sign_in(server, "ann")
    server.stop()
    write_tenants(tmp_path, {"handbook": {}, "people": {"kb": "hr"}})
    server = InProcess(tmp_path)
    eventually(lambda: not server.service.state.recall("signs-in"))
    server.stop()
    assert not session(office(), ann)["person"]


def test_turning_sign_in_off_opens_nothing(office, tmp_path):
    server = office({"": {"groups": "staff"}})
    ann = sign_in(server, "ann")
    (tmp_path / "cag.toml").write_text('groups = "staff"')
    server.reload()
    assert [status(server, each) for each in (ann, {})] == [401, 401]
    assert "without [sign_in]" in server.status()["warnings"][0]


def test_two_servers_share_sessions_and_outlast_their_database(office, postgres, tmp_path):
    flags = {"database_url": postgres.new_database()}
    first = office(flags=flags)
    second = InProcess(tmp_path, state_dir=tmp_path / "second", **flags)
    try:
        ann = cookies_set(call_back(second, *come_back(first, "ann")))
        bob, eve = sign_in(first, "bob"), sign_in(first, "eve")
        assert [status(each, who) for each in (first, second) for who in (ann, bob)] == [200] * 4
        sign_out(first, ann)
        eventually(lambda: status(second, ann) == 401)

        postgres.stop()
        try:
            assert [status(second, bob), status(second, eve)] == [200, 503]
            assert "postgresql" not in second.ask("?", headers=eve).text
            assert any("Sign-in is failing" in each for each in second.status()["warnings"])
            assert (sign_out(first, bob).status_code, status(first, bob)) == (200, 401)
        finally:
            postgres.start()
        eventually(lambda: status(second, bob) == 401)
    finally:
        second.stop()


def test_a_code_is_no_use_twice_or_in_another_browser(office):
    server = office()
    theirs, their_cookie = come_back(server, "bob")
    query, cookie = come_back(server, "ann")
    for attempt, cause in [
        ((query, {}), "another browser"),
        ((query, their_cookie), "another browser"),
        ((query | {"state": "é"}, cookie), "another browser"),
        ((query, {"Cookie": "cag_sign_in=a.http%3A%2F%2F%5B"}), "another browser"),
        ((query | {"state": theirs["state"]}, their_cookie), "challenge"),
        ((query, cookie), None),
        ((query, cookie), "invalid_grant"),
    ]:
        found = session(server, cookies_set(call_back(server, *attempt)))
        assert (cause in found["failure"] and not found["person"]) if cause else found["person"]


@pytest.mark.parametrize("change", [{"iss": "https://a.example"}, {"exp": 1}, {"nonce": None}])
def test_an_id_token_is_checked(office, provider, change):
    server, provider.id_claims = office(), change
    found = session(server, sign_in(server, "ann"))
    assert (found["person"], "ID token is not valid" in found["failure"]) == (None, True)


def test_a_wrong_secret_or_issuer_is_named(office, provider, tmp_path):
    server = office({"": {"groups": "staff", "sign_in_secret": "wrong"}})
    assert "CAG_SIGN_IN_SECRET" in session(server, sign_in(server, "ann"))["failure"]
    provider.metadata = {"issuer": "https://login.example/{tenantid}/v2.0"}
    server.http.post("/auth/sign-in", params={"page": f"{server.url}/"})
    assert "Correct sign_in.issuer" in server.status()["warnings"][0]


def test_okta_keeps_groups_and_verification_for_its_user_info(office, provider):
    provider.id_claims = {"groups": None, "email_verified": None}
    provider.metadata = {"scopes_supported": ["openid", "groups"]}
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    provider.add("oli", groups=["hr"], email_verified=True)
    server = office({"a": {"groups": ["hr"]}, "b": {"groups": ["@Example.com"]}})
    assert session(server, sign_in(server, "oli"))["person"]["tenants"] == ["a", "b"]
    assert provider.authorization["scope"] == "openid profile email groups"


def test_entra_is_asked_for_the_groups_that_a_token_has_no_room_for(office, provider):
    ids = sorted(str(uuid.UUID(int=0xABC + number)) for number in range(25))
    overage = {"_claim_names": {"groups": "src1"}, "_claim_sources": {"src1": {}}}
    provider.add("max", **overage)
    server = office({"a": {"groups": ids[:-1]}, "b": {"groups": [ids[-1].upper(), "a name"]}})
    assert "too many groups" in session(server, sign_in(server, "max"))["failure"]

    provider.metadata, provider.graph_groups = {"msgraph_host": "graph.example"}, {ids[-1]}
    assert session(server, sign_in(server, "max"))["person"]["tenants"] == ["b"]
    assert "User.Read" in provider.authorization["scope"]
    assert "too many groups" in server.ask("?", key=provider.token(**overage)).text


GOOGLE = {"iss": "accounts.google.com", "email_verified": True}


@pytest.mark.parametrize(
    ("claims", "groups"),
    [
        ({"groups": ["/staff", "/sales/staff", "HR", 7, None]}, {"staff", "sales/staff", "HR"}),
        ({"groups": "staff", "roles": ["Editor"], "other": ["x"]}, {"staff", "Editor"}),
        ({"groups": ["@a.example", "/Ann@a.example"]}, {"group:@a.example", "group:ann@a.example"}),
        ({"email": "Ann@A.example", "email_verified": True}, {"ann@a.example", "@a.example"}),
        ({"email": "ann@a.example", "email_verified": "false"}, set()),
        ({"email": "ann@a.example", "preferred_username": "ann@a.example"}, set()),
        ({"email": "@a.example@b.example", "email_verified": True}, set()),
        (GOOGLE | {"email": "ann@a.example", "hd": "a.example"}, {"ann@a.example", "@a.example"}),
        (GOOGLE | {"email": "ann@a.example"}, set()),
        (GOOGLE | {"email": "ann@gmail.com"}, {"ann@gmail.com", "@gmail.com"}),
    ],
)
def test_the_groups_in_claims(claims, groups):
    assert groups_of(claims, ["groups", "roles"]) == groups


def test_googles_id_token_is_no_access_token_even_without_a_nonce():
    assert is_access_token({}, {"iss": "https://login.example"})
    assert not is_access_token({}, GOOGLE)


def test_the_api_takes_access_tokens_for_our_audience_only(office, provider):
    other = provider.keys[1]
    server = office()
    sign_in(server, "ann")

    def token(**changes):
        return provider.token(**{"groups": ["staff"]} | changes)

    good = [token(), token(aud=["account", "cag"]), token(nonce="n", typ="Bearer")]
    good.append(token(nonce="n", header={"typ": "at+jwt"}))
    assert [status(server, bearer(each)) for each in good] == [200] * 4
    assert server.openai(token()).models.list().data

    claims = {"iss": provider.url, "aud": "cag", "exp": time.time() + 300, "groups": ["staff"]}
    shared = OctKey.import_key(provider.key.as_dict()["n"])
    bad = {
        "another audience": token(aud="other"),
        "no audience": token(aud=None),
        "another issuer": token(iss="https://login.example"),
        "expired": token(exp=time.time() - 1),
        "nobody's": token(sub=None),
        "endless": token(exp=None),
        "not yet valid": token(nbf=time.time() + 600),
        "forged": token(key=other, header={"kid": provider.key.kid}),
        "unknown key": token(key=other),
        "shared secret": jwt.encode({"alg": "HS256", "kid": provider.key.kid}, claims, shared),
        "unsigned": "eyJhbGciOiJub25lIn0." + token().split(".")[1] + ".",
        "ID token": provider.id_token,
        "Keycloak's ID token": token(typ="ID"),
        "garbage": "a.b.c",
        "no header": "W10.W10.W10",
        "odd header": "eyJhbGciOltdfQ.e30.e30",
        "empty": "..",
    }
    assert {why: status(server, bearer(each)) for why, each in bad.items()} == dict.fromkeys(
        bad, 401
    )
    assert status(server, bearer(token(groups=["contractors"]))) == 403
    assert server.http.get("/admin/status", headers=bearer(token())).status_code == 403


def test_access_tokens_follow_rotated_keys_and_outlast_the_provider(office, provider, monkeypatch):
    old, new = provider.keys
    server = office(audience="api://cag", groups_claim="roles")

    def asks(key):
        return status(server, bearer(provider.token(key, aud="api://cag", roles=["staff"])))

    assert asks(old) == 200
    provider.key = new
    assert [asks(new), asks(old)] == [200, 401]
    provider.is_down = True
    assert [asks(old), asks(new)] == [401, 200]
    monkeypatch.setattr("cagserver.auth.sign_in.provider._SOONEST_SECONDS", 1000)
    monkeypatch.setattr("cagserver.auth.sign_in.provider._RETRY_SECONDS", 1000)
    provider.paths.clear()
    assert ([asks(old) for _ in range(5)], provider.paths) == ([401] * 5, [])


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ('issuer = "http://login.example"\nclient_id = "c"', "https://"),
        ('issuer = "http://localhost.example"\nclient_id = "c"', "https://"),
        ('issuer = "https://login.example"', "client_id"),
        ('issuer = "https://a.example"\nclient_id = "c"\nclient_secret = "hush"', "SIGN_IN_SECRET"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, table, named):
    (tmp_path / "cag.toml").write_text(f"[sign_in]\n{table}")
    with pytest.raises(CagError, match=named) as raised:
        load_settings({"config": tmp_path / "cag.toml"})
    assert "hush" not in str(raised.value)


def test_nothing_is_imported_until_it_is_configured(tmp_path):
    program = """
import sys
from cagserver.api.app import create_app
from cagserver.app.service import Service
from cagserver.settings import load_settings
create_app(Service(lambda: load_settings({})))
print(*{"authlib", "joserfc", "limits", "cagserver.auth.sign_in"} & sys.modules.keys(), end="")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"")
