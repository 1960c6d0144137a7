import gzip
import os
import random
import ssl
import subprocess
import threading
import time
from base64 import b64encode
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from cagserver.connectors.web import site as site_module
from cagserver.connectors.web.scope import DOCUMENTS, Scope
from cagserver.documents.filetypes import is_litter, suffix_of
from cagserver.remotes import parse_remote
from connectors.sources import Reply, needs, page, redirect, sitemap
from support.servers import write_files

PDF = Reply(b"%PDF-1.4 terms", headers={"Content-Type": "application/octet-stream"})
NAMES = ["leave", "travel", "pay", "conduct", "hours", "tools"]
SIGN_IN = '<title>Sign in</title><form><input type="password"></form>'


@pytest.fixture
def handbook(site, mirrored):
    """Synced once."""
    site.pages = {"/": page("Home", *NAMES)} | {f"/{name}": page(name.title()) for name in NAMES}
    mirror = mirrored(site.url)
    assert len(mirror.sync()) == 7
    return mirror


def test_links_are_followed_within_the_prefix_and_the_host(site, new_site, mirrored):
    other = new_site()
    links = ["a#top", "a?utm_source=x", "sub/", "terms.pdf", "logo.png", "data", "broken", "away"]
    links += ["../about", "%2e%2e/about", "/docs-old/", f"{other.url}/docs/x", "mailto:a@b.c"]
    site.pages = {
        "/docs": redirect("/docs/"),
        "/docs/": page("Home", *links, "http://[", f"//127.0.0.1:{other.server_port}/"),
        "/docs/a": page("A"),
        "/docs/sub/": page("Sub", "b.html", head='<base href="/docs/deep/">'),
        "/docs/deep/b.html": "<font>" * 3000 + '<a href="../old">c</a>',
        "/docs/old": '<meta http-equiv="refresh" content="0; url=c">',
        "/docs/c": page("C"),
        "/docs/terms.pdf": PDF,
        "/docs/data": Reply("{}", headers={"Content-Type": "application/json"}),
        "/docs/away": redirect(f"{other.url}/docs/?token=abc"),
    }
    mirror = mirrored(f"{site.url}/docs")
    mirror.sync()
    assert {path: url.removeprefix(site.url) for path, url in mirror.urls.items()} == {
        "index.html": "/docs/",
        "a.html": "/docs/a",
        "sub/index.html": "/docs/sub/",
        "deep/b.html": "/docs/deep/b.html",
        "c.html": "/docs/c",
        "terms.pdf": "/docs/terms.pdf",
    }
    assert mirror.omitted.keys() == {"logo.png", "data.html", "away.html"}
    assert f"leads to {other.url}/docs/," in mirror.omitted["away.html"]
    outside = {target for target in site.requests if not target.startswith("/docs/")}
    assert (outside, other.requests) == ({"/docs", "/robots.txt", "/sitemap.xml"}, [])


def test_sitemaps_and_links_add_up_and_an_unchanged_site_sends_no_body(site, new_site, mirrored):
    other, url = new_site(), site.url
    maps = [f"{url}/one.xml.gz", f"{url}/two.txt", f"{url}/all.xml", f"{other.url}/theirs.xml"]
    site.pages = {
        "/robots.txt": f"Sitemap: {url}/all.xml\nUser-agent: *\nDisallow: /*secret",
        "/all.xml": sitemap(*maps, kind="sitemap"),
        "/one.xml.gz": Reply(
            gzip.compress(sitemap(f"{url}/a?x=1&amp;y=2", f"{url}/gone").encode())
        ),
        "/two.txt": f"{url}/b\n{url}/top-secret\n{other.url}/c",
        "/": page("Home"),
        "/a?x=1&y=2": page("A", "unlisted"),
        "/b": page("B"),
        "/unlisted": page("Unlisted"),
    }
    mirror = mirrored(url)
    assert mirror.sync().keys() == {"index.html", "a@x=1&y=2.html", "b.html", "unlisted.html"}
    assert mirror.omitted == {"top-secret.html": "ignored: robots.txt disallows it"}
    assert "/top-secret" not in site.requests and other.requests == []
    generation, site.bodies = mirror.generation, []
    mirror.sync()
    assert (site.bodies, mirror.generation) == ([], generation)
    site.pages["/b"] = page("New")
    assert b"New" in mirror.sync()["b.html"] and site.bodies == ["/b"]


def test_a_file_server_that_only_knows_dates(tmp_path, mirrored):
    statuses, now = [], time.time()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, code):
            statuses.append((self.path, code))

        def date_time_string(self, timestamp=None):
            return formatdate(timestamp or now, usegmt=True)

    def write(name, text, at):
        os.utime(write_files(tmp_path / "www", {name: text}) / name, (at, at))

    write("index.html", page("Old", "new.html"), now - 60)
    write("new.html", page("25 days"), now)
    handler = partial(Handler, directory=tmp_path / "www")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        mirror = mirrored(f"http://127.0.0.1:{server.server_port}/")
        mirror.sync()
        write("new.html", page("30 days"), now)  # within the second of the first download
        assert b"30 days" in mirror.sync()["new.html"] and ("/", 304) in statuses
        server.shutdown()


@pytest.mark.parametrize("gone", [404, 410, redirect("/"), redirect("http://127.0.0.1:9/", 308)])
def test_a_page_that_is_gone_is_deleted(site, handbook, gone):
    site.pages["/pay"] = gone
    assert len(handbook.sync()) == 6 and "pay.html" not in handbook.files


def test_a_page_that_only_lost_its_link_stays_until_it_is_gone(site, handbook):
    site.pages |= {"/": page("Home"), "/pay": redirect("/salary"), "/salary": page("Pay")}
    assert len(handbook.sync()) == 7 and handbook.urls["salary.html"] == f"{site.url}/salary"
    site.pages = {"/": page("Home")}
    assert handbook.sync().keys() == {"index.html"}


@pytest.mark.parametrize(
    "fault",
    [
        500,
        403,
        SIGN_IN,
        redirect("/pay"),
        redirect("http://127.0.0.1:9/sso", 302),
        Reply("<p>Cut", headers={"Content-Length": 100}),
    ],
)
def test_a_page_out_of_order_keeps_its_copy_while_the_rest_goes_on(site, handbook, fault):
    before = handbook.files["pay.html"]
    site.pages |= {"/pay": fault, "/leave": page("30 days")}
    assert handbook.try_sync().startswith("pay.html: ")
    assert handbook.files["pay.html"] == before and b"30 days" in handbook.files["leave.html"]
    site.pages["/pay"] = page("Back")
    assert b"Back" in handbook.sync()["pay.html"]


def test_a_page_that_a_working_site_refuses_for_long_is_withdrawn(site, handbook, monkeypatch):
    site.pages |= {"/pay": 403, "/leave": 500}
    assert "pay.html: HTTP 403" in handbook.try_sync()
    monkeypatch.setattr(site_module, "REFUSED_SECONDS", 0)
    assert handbook.try_sync() == "leave.html: HTTP 500."
    assert "pay.html" not in handbook.files and "leave.html" in handbook.files


def to_sign_in(request):
    is_there = request.path.startswith("/login")
    return SIGN_IN if is_there else redirect(f"/login?next={request.path}", 302)


OUTAGES = {
    "errors": lambda request: 503,
    "robots.txt alone": lambda request: 500 if request.path == "/robots.txt" else None,
    "all but robots.txt": lambda request: 404 if request.path == "/robots.txt" else 502,
    "busy": lambda request: 429 if request.path == "/pay" else None,
    "busy for an hour": lambda request: Reply(status=503, headers={"Retry-After": 3600}),
    "nothing found": lambda request: 404,
    "forbidden": lambda request: 403,
    "all disallowed": lambda request: "User-agent: *\nDisallow: /",
    "maintenance": lambda request: page("Back soon"),
    "maintenance that quotes the URL": lambda request: page(request.path, title="Back soon"),
    "maintenance by redirect": lambda r: page("Soon") if r.path == "/m" else redirect("/m", 302),
    "sign-in": lambda request: SIGN_IN,
    "sign-in by redirect": to_sign_in,
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_changes_nothing(site, handbook, outage):
    before, site.override = handbook.files, OUTAGES[outage]
    site.pages["/leave"] = 404
    assert handbook.try_sync() and handbook.files == before
    site.override = lambda request: None
    assert len(handbook.sync()) == 6


@pytest.mark.parametrize("outage", ["nothing found", "maintenance", "errors"])
@pytest.mark.parametrize("sound_requests", [3, 7])
def test_an_outage_that_begins_in_mid_crawl_deletes_nothing(site, handbook, outage, sound_requests):
    before, numbers = handbook.files, count()
    site.override = lambda request: next(numbers) >= sound_requests and OUTAGES[outage](request)
    assert handbook.try_sync() and handbook.files == before


def test_maintenance_is_noticed_on_a_site_of_one_page(site, mirrored):
    site.pages["/faq.html"] = page("Answers")
    mirror = mirrored(f"{site.url}/faq.html")
    mirror.sync()
    site.override = OUTAGES["maintenance"]
    assert "same page" in mirror.try_sync() and b"Answers" in mirror.files["faq.html"]


def test_the_operator_can_vouch_for_what_looks_like_an_outage(site, handbook):
    site.pages |= {f"/{name}": redirect("/") for name in NAMES}
    assert "cag reload --force" in handbook.try_sync()
    assert handbook.sync(force=True).keys() == handbook.sync().keys() == {"index.html"}


def test_a_site_whose_words_differ_on_every_request_still_syncs(site, mirrored):
    numbers = count()
    site.override = lambda r: r.path in ("/", "/a") and page(f"{r.path} {next(numbers)}", "/a")
    mirror = mirrored(site.url)
    assert mirror.sync() != mirror.sync()


@pytest.mark.parametrize(
    ("start", "said"),
    [(SIGN_IN, "asks for a password"), (redirect("http://127.0.0.1:9/new"), "127.0.0.1:9/new")],
)
def test_a_first_sync_that_finds_no_page_says_why(site, mirrored, start, said):
    site.pages["/"] = start
    assert said in mirrored(site.url).try_sync()


NOTICES = {
    **{name: outage for name, outage in OUTAGES.items() if name.startswith("maintenance")},
    "in any words": lambda request: page("Un attimo, per favore", "/status"),
    "only at the front": lambda request: (
        page("Down for maintenance") if request.path == "/" else 404
    ),
}


@pytest.mark.parametrize("notice", NOTICES)
def test_a_first_sync_takes_no_maintenance_page_for_the_site(site, mirrored, notice):
    site.override, mirror = NOTICES[notice], mirrored(site.url)
    assert "maintenance" in mirror.try_sync() and not mirror.files
    site.override = lambda request: None
    site.pages = {"/": page("Home", "/news"), "/news": page("Down for maintenance on Sunday")}
    assert mirror.sync().keys() == {"index.html", "news.html"}


def test_a_sitemap_is_read_as_far_as_it_is_sound(site, mirrored):
    picture = f'<i:image xmlns:i="urn:i"><i:loc>{site.url}/picture</i:loc></i:image>'
    site.pages = {f"/{name}": page(name) for name in ("a", "b", "c", "picture")}
    site.pages["/sitemap.xml"] = (
        f"<urlset><url><loc>\n<![CDATA[{site.url}/a]]></loc>{picture}</url>"
        f"<url><loc>{site.url}/x?y&z</loc></url><url><loc/></url>"
        f"<url><loc>{site.url}/b</loc></url><url><loc>{site.url}/c</loc></url><url><lo"
    )
    assert mirrored(site.url).sync().keys() == {"a.html", "b.html", "c.html"}


def test_a_site_that_only_javascript_draws_is_refused(site, mirrored):
    listing = sitemap(*(f"{site.url}/{name}" for name in NAMES))
    site.override = lambda r: listing if r.path == "/sitemap.xml" else page("Loading")
    assert "JavaScript" in mirrored(site.url).try_sync()


def test_the_same_words_are_kept_once_and_other_words_always(site, mirrored):
    def claiming(canonical, text, token):
        return page(text, head=f'<link rel="canonical" href="{canonical}"><script>{token}</script>')

    site.pages = {
        "/": page("Home", "/p?id=1", "/leave-policy", "/b"),
        "/p?id=1": claiming("/leave-policy", "Leave", 1),
        "/leave-policy": claiming("/leave-policy", "Leave", 2),
        "/b": claiming("/", "Its canonical link is wrong", 3),
    }
    mirror = mirrored(site.url)
    assert mirror.sync().keys() == {"index.html", "leave-policy.html", "b.html"}
    assert mirror.omitted == {"p@id=1.html": "ignored: the same as leave-policy.html"}
    del site.pages["/leave-policy"]
    assert b"Leave" in mirror.sync()["p@id=1.html"]


@pytest.mark.parametrize(
    "endless",
    [
        lambda n: (f"/cal/{2000 + n // 12}/{n % 12 + 1}", f"Month {n}"),
        lambda n: (f"/list?page={n}", f"List {n}"),
        lambda n: ("/more" * (n + 1) + "/", "Always the same"),
    ],
)
def test_an_endless_run_ends_and_a_long_one_does_not(site, mirrored, endless):
    site.pages = {endless(n)[0]: page(endless(n)[1], endless(n + 1)[0]) for n in range(200)}
    site.pages |= {f"/p/{n}": page(f"Part {n}", f"/p/{n + 1}") for n in range(60)}
    site.pages["/"] = page("Home", endless(0)[0], "/p/0")
    mirror = mirrored(site.url)
    files = mirror.sync()
    assert "p/59.html" in files and len(site.requests) < 120
    assert any("not followed" in why for why in mirror.omitted.values())
    assert mirror.sync() == files


def test_beyond_a_sitemap_links_are_followed_only_so_far(site, mirrored):
    site.pages = {f"/p/{n}": page(f"Part {n}", f"/p/{n + 1}") for n in range(60)}
    site.pages["/sitemap.xml"] = sitemap(f"{site.url}/p/0")
    assert mirrored(site.url).sync().keys() == {f"p/{n}.html" for n in range(14)}


def test_after_any_changes_the_mirror_holds_each_page_of_the_site_once(site, mirrored):
    rng, targets = random.Random(1), ["/a", "/a.html", "/A", "/a/", "/a?x=1", "/b", "/c"]
    site.pages = {"/": page("Home", *targets, *NAMES)} | {f"/{name}": page(name) for name in NAMES}
    mirror = mirrored(site.url)
    for _ in range(40):
        for target in rng.sample(targets, 2):
            site.pages[target] = rng.choice([404, redirect("/pay"), *map(page, "wxyz")])
        files = mirror.sync()
        shown = {reply for reply in site.pages.values() if isinstance(reply, str)}
        assert sorted(content.decode() for content in files.values()) == sorted(shown)
        for path, url in mirror.urls.items():
            assert files[path].decode() == site.pages[url.removeprefix(site.url)]


def test_limits_on_pages_and_bytes(site, handbook, mirrored):
    few = mirrored(site.url, max_pages=3)
    assert "max_pages" in few.try_sync() and len(few.files) == 3
    handbook.terms["max_pages"] = 3
    assert "max_pages" in handbook.try_sync() and len(handbook.files) == 7
    assert "max_source_bytes" in mirrored(site.url, max_bytes=300).try_sync()
    site.pages["/pay"] = Reply(
        gzip.compress(b" " * (8 << 20)), headers={"Content-Encoding": "gzip"}
    )
    mirror = mirrored(site.url)
    assert len(mirror.sync()) == 6 and "max_file_bytes" in mirror.omitted["pay.html"]


def test_a_lowered_limit_applies_to_an_unchanged_page(handbook):
    handbook.terms["max_file_bytes"] = len(handbook.files["index.html"]) - 1
    assert len(handbook.sync()) == len(handbook.sync()) == 6
    assert "max_file_bytes" in handbook.omitted["index.html"]


def test_excluded_pages_are_not_asked_for(site, handbook):
    handbook.terms |= {"exclude": ("pay*",), "include": ("*.pdf",)}
    site.requests.clear()
    assert len(handbook.sync()) == 6 and "/pay" not in site.requests


def test_crawl_delay_and_retry_after_are_honoured(site, mirrored):
    times, busy = [], iter([Reply(status=429, headers={"Retry-After": "0"})])
    site.override = lambda r: times.append(time.monotonic()) or (r.path == "/b" and next(busy, 0))
    site.pages = {"/": page("Home", "a", "b"), "/a": page("A"), "/b": page("B")}
    site.pages["/robots.txt"] = (
        "User-agent: *\nDisallow: /\n\nUser-agent: cagserver\nCrawl-delay: 0.1"
    )
    began = time.monotonic()
    assert len(mirrored(site.url).sync()) == 3
    assert times[-1] - began >= 0.1 * (len(times) - 1)


@pytest.mark.parametrize(
    ("text", "encoding", "label"),
    [
        ("Отпуск 28 дней", "koi8-r", "KOI8-R"),
        ("Café €40", "cp1252", "iso-8859-1"),
        ("Café €40", "utf-8", "iso-8859-1"),
        ("休暇①", "cp932", '"Shift_JIS"'),
        ("Leave", "utf-16-le", "utf-16le"),
    ],
)
def test_an_encoding_that_only_the_header_names(site, mirrored, text, encoding, label):
    headers = {"Content-Type": f"text/html; charset={label}"}
    site.pages["/"] = Reply(page(text).encode(encoding), headers=headers)
    assert mirrored(site.url).sync()["index.html"] == page(text).encode("utf-8-sig")


def test_credentials_go_to_the_site_and_nowhere_else(site, mirrored):
    pages = {"/": page("Home", "/a?key=sesame77"), "/a": page("A")}
    expected = "Basic " + b64encode(b"ann:p@ss/word").decode()

    def guarded(request):
        path, _, query = request.path.partition("?")
        is_known = request.headers["Authorization"] == expected and query == "key=sesame77"
        return pages.get(path, 404) if is_known else 401

    site.override = guarded
    mirror = mirrored(site.url.replace("//", "//ann:p%40ss%2Fword@") + "/?key=sesame77")
    mirror.sync()
    assert mirror.urls == {"index.html": f"{site.url}/", "a.html": f"{site.url}/a"}
    site.override = lambda request: Reply(headers={"Content-Length": "many"})
    error = mirror.try_sync()
    assert "robots.txt" in error and "sesame77" not in error and "word" not in error


def test_a_certificate_that_nobody_vouches_for_is_refused(site, mirrored, tmp_path):
    needs("openssl")
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=127.0.0.1"]
    command += ["-keyout", tmp_path / "key", "-out", tmp_path / "certificate"]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    accept = site.get_request
    site.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("", 0))
    assert "SSL_CERT_FILE" in mirrored(site.url.replace("http:", "https:")).try_sync()
    assert site.requests == []


def test_a_damaged_mirror_is_mended(site, handbook):
    before = handbook.files
    (handbook.mirror.files / "pay.html").write_bytes(b"")
    assert handbook.sync() == before
    (handbook.mirror.current / "manifest.json").write_text("{")
    assert handbook.sync() == before and len(handbook.urls) == 7


def test_urls_that_want_one_name_each_keep_their_own(site, mirrored):
    targets = ["/a", "/a.html", "/A", "/a.html/b", "/a%2Fb", "/a_b", "/.well-known/x", "/4913/x"]
    site.pages = {target: page(f"At {target}") for target in targets}
    site.pages["/"] = page("Home", *targets[1:])
    mirror = mirrored(site.url)
    mirror.sync()
    before, site.pages["/"] = mirror.urls, page("Home", *targets)
    files = mirror.sync()
    assert before.items() < mirror.urls.items() and len(files) == len(targets) + 1
    assert all(
        f"At {mirror.urls[p][len(site.url) :]}<".encode() in files[p]
        for p in files
        if p != "index.html"
    )


def test_any_link_gives_a_target_on_the_site_and_a_name_within_the_mirror():
    scope, rng = Scope(parse_remote("https://example.com/docs/")), random.Random(0)
    parts = ["/", "/", "..", ".", "%2e", "%2F", "%00", "%ff", "\\", "?", "#", "@", ":", "//", "~"]
    parts += ["a", "é" * 90, ".tmp", ".html", "\n", " ", "%", "http:", "example.com", "\ud800"]
    for _ in range(3000):
        link = "".join(rng.choices(parts, k=rng.randint(1, 7)))
        target = scope.target("https://example.com/docs/a/", link)
        if target and scope.contains(target):
            assert scope.request_url(target).host == "example.com"
            *folders, name = scope.file_name(target, ".html").split("/")
            assert name.endswith(".html") and not DOCUMENTS & set(map(suffix_of, folders))
            assert all(p and not is_litter(p) and len(p.encode()) < 255 for p in [*folders, name])


def test_a_redirect_to_https_moves_the_site_and_no_other_does():
    scope = Scope(parse_remote("http://example.com/"))
    assert not any(
        map(scope.upgrade, ["https://www.example.com/", "https://example.com:8443/", ""])
    )
    assert scope.upgrade("https://example.com/robots.txt")
    assert (
        scope.url(scope.target(scope.url("/"), "http://example.com/a")) == "https://example.com/a"
    )
