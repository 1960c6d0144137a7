import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from cagserver.connectors import programs
from connectors.sources import Reply, needs
from support.servers import eventually, free_port, write_files


@pytest.fixture(autouse=True)
def rclone():
    needs("rclone")


@contextmanager
def webdav(folder, port):
    command = ["rclone", "serve", "webdav", folder, "--addr", f"127.0.0.1:{port}", "--quiet"]
    command += ["--user=ann", "--pass=sesame77", "--dir-cache-time=0s"]
    with subprocess.Popen(command) as server:

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens)
            yield
        finally:
            server.kill()


def listing(*entries):
    """A WebDAV folder. A name that ends in a slash is a folder."""
    rows = "".join(
        f"<response><href>{name}</href><propstat><prop>"
        f"<resourcetype>{'<collection/>' * name.endswith('/')}</resourcetype>"
        f"<getcontentlength>4</getcontentlength><getlastmodified>{day} Jan 2020 00:00:00 GMT"
        "</getlastmodified></prop><status>HTTP/1.1 200 OK</status></propstat></response>"
        for name, day in entries
    )
    return Reply(f'<multistatus xmlns="DAV:">{rows}</multistatus>', 207)


def test_a_webdav_folder_is_kept_in_step(tmp_path, mirrored, monkeypatch):
    names = {"leave.md": "25 days", "hr/new\nline.md": "Odd", "#1 *.md": "Odder", "film.mp4": "x"}
    folder, port = write_files(tmp_path / "drive/Policies", names), free_port()
    for name in names:
        os.utime(folder / name, (1e9, 1e9))
    obscured = subprocess.check_output(["rclone", "obscure", "sesame77"], text=True).strip()
    mirror = mirrored(
        f"rclone::webdav,url='http://127.0.0.1:{port}',user=ann,pass={obscured}:Policies"
    )
    commands, run = [], programs.run
    monkeypatch.setattr(programs, "run", lambda c, *more: commands.append(c) or run(c, *more))
    with webdav(folder.parent, port):
        files = mirror.sync()
        assert files == {"leave.md": b"25 days", "hr/new␊line.md": b"Odd", "#1 *.md": b"Odder"}
        assert list(mirror.omitted) == ["film.mp4"]
        assert mirror.sync() == files
        assert [command[1] for command in commands] == ["lsjson", "copy", "lsjson"]
        shutil.rmtree(folder / "hr")
        write_files(folder, {"leave.md": "30 days"})
        files = mirror.sync()
        assert files == {"leave.md": b"30 days", "#1 *.md": b"Odder"}
        folder.rename(tmp_path / "away")
        assert "directory not found" in mirror.try_sync()
        folder.mkdir()
        assert "lists no files" in mirror.try_sync() and mirror.files == files
    assert "connection refused" in mirror.try_sync() and mirror.files == files
    assert obscured not in str(commands)


def test_what_cannot_be_listed_or_copied_is_not_deleted(site, mirrored, tmp_path):
    (tmp_path / "rclone.conf").write_text(f"[drive]\ntype = webdav\nurl = {site.url}")

    def with_date(day):
        top = listing(("/", day), ("/a.md", day), ("/b.md", day), ("/hr/", day))
        return {"/": top, "/hr/": listing(("/hr/", day), ("/hr/c.md", "Wed, 01"))}

    site.pages = with_date("Wed, 01") | {"/a.md": "Aaaa", "/b.md": "Bbbb", "/hr/c.md": "Cccc"}
    mirror = mirrored("rclone:drive:")
    before = mirror.sync()
    site.pages["/hr/"] = 403
    assert "403" in mirror.try_sync() and mirror.files == before and len(before) == 3
    site.pages |= with_date("Thu, 02") | {"/a.md": "New!", "/b.md": 403}
    assert mirror.try_sync().startswith("b.md: ")
    assert mirror.files == before | {"a.md": b"New!"}
    assert "rclone config" in mirrored("rclone:other:").try_sync()


@pytest.mark.parametrize("placeholder", [0, 946_684_800])
def test_an_edit_of_the_same_size_is_seen_in_a_store_without_times(tmp_path, mirrored, placeholder):
    mirror = mirrored(f"rclone::local:{tmp_path}/drive")
    for text in ("25 days", "30 days"):
        file = write_files(tmp_path / "drive", {"leave.md": text}) / "leave.md"
        os.utime(file, (placeholder, placeholder))
        assert mirror.sync() == {"leave.md": text.encode()}


def test_an_entry_that_names_a_file_is_refused_and_reads_none_beside_it(tmp_path, mirrored):
    folder = write_files(tmp_path / "drive", {"leave.md": "25 days", "pay.md": "Secret"})
    mirror = mirrored(f"rclone::local:{folder}/leave.md")
    assert "not a folder" in mirror.try_sync() and not mirror.files


def test_a_missing_program_is_named(mirrored, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "rclone is not installed" in mirrored("rclone:drive:").try_sync()
