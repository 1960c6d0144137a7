"""A web site and a git repository for tests to change, and a mirror to sync them into."""

import asyncio
import contextlib
import hashlib
import secrets
import shutil
import subprocess
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cagserver.connectors.draft import GENERATION, SyncJob
from cagserver.connectors.syncer import from_remote, sync_once
from cagserver.documents.mirrors import Manifest
from cagserver.documents.selection import Mirror
from cagserver.remotes import parse_remote
from support.servers import write_files


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def on_disk(server, word):
    """The files in the state folder that hold it."""
    return [path for path, content in server.stored().items() if word in content]


@dataclass
class Reply:
    body: bytes | str = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


def page(text, *links, title=None, head=""):
    anchors = "".join(f'<a href="{link}">more</a> ' for link in links)
    return f"<html><head><title>{title or text}</title>{head}</head><body><p>{text}</p>{anchors}"


def redirect(to, status=301):
    return Reply(status=status, headers={"Location": to})


def sitemap(*urls, kind="url"):
    root = "urlset" if kind == "url" else "sitemapindex"
    rows = "".join(f"<{kind}><loc>{url}</loc></{kind}>" for url in urls)
    return f'<{root} xmlns="http://www.sitemaps.org/schemas/sitemap/0.9">{rows}</{root}>'


class Site(ThreadingHTTPServer):
    """`pages` maps a target to HTML, a `Reply` or a status. `override(request)` comes first."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.override = {}, lambda request: None
        self.requests, self.bodies = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.requests.append(self.path)
        reply = site.override(self) or site.pages.get(self.path, 404)
        if not isinstance(reply, Reply):
            reply = Reply(status=reply) if isinstance(reply, int) else Reply(reply)
        body = reply.body.encode() if isinstance(reply.body, str) else reply.body
        tag, status = f'"{hashlib.sha256(body).hexdigest()}"', reply.status
        headers = {"Content-Type": "text/html", "Content-Length": len(body), "ETag": tag}
        headers |= reply.headers
        if status == 200 and self.headers["If-None-Match"] == tag:
            status, body = 304, b""
        elif status == 200:
            site.bodies.append(self.path)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_PROPFIND = do_GET

    def log_message(self, *args):
        pass


class Repository:
    def __init__(self, folder, files, *options):
        needs("git")
        self.folder, self.url = folder, f"git+file://{folder}"
        folder.mkdir()
        self.git("init", "--initial-branch=main", *options)
        self.commit(files)

    def git(self, *arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", *who, "-C", self.folder, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self, files, *options):
        for name in [name for name, text in files.items() if text is None]:
            (self.folder / name).unlink()
        write_files(self.folder, {name: text for name, text in files.items() if text is not None})
        self.git("add", "--all")
        self.git("commit", "--message=change", *options)


class Mirrored:
    """One entry of `kb`, without a server."""

    def __init__(self, home, entry, **changes):
        self.mirror = Mirror(home, parse_remote(entry))
        self.terms = {"prefix": "", "include": (), "exclude": (), "max_files": 1000}
        self.terms |= {"max_file_bytes": 1 << 20, "max_pages": 1000, "max_bytes": 1 << 24} | changes

    def try_sync(self, force=False):
        """Returns what failed."""
        folder = self.mirror.home / f"{GENERATION}{secrets.token_hex(4)}"
        job = SyncJob(self.mirror, **self.terms)
        return asyncio.run(sync_once(job, from_remote, folder, force=force))[1]

    def sync(self, force=False):
        assert self.try_sync(force) is None
        return self.files

    @property
    def files(self):
        found = (path for path in self.mirror.files.rglob("*") if not path.is_dir())
        return {str(path.relative_to(self.mirror.files)): path.read_bytes() for path in found}

    @property
    def urls(self):
        return {path: file.url for path, file in Manifest.of(self.mirror).files.items()}

    @property
    def omitted(self):
        return {path: ": ".join(why) for path, why in Manifest.of(self.mirror).omitted.items()}

    @property
    def generation(self):
        return self.mirror.current.readlink()
