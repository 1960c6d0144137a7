import contextlib
import os
import shutil
import subprocess
from base64 import b64encode

import psutil
import pytest

from cagserver.connectors import programs
from cagserver.connectors.git_hosts import file_url
from connectors.sources import Reply, Repository, needs
from support.servers import eventually

FILES = {"README.md": "Top", "hr/leave.md": "25 days", "hr/Café menu.md": "Soup"}


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "handbook.git", FILES)


def smart_http(repository, request):
    """git's own server."""
    path, _, query = request.path.partition("?")
    environment = os.environ | {
        "GIT_PROJECT_ROOT": str(repository.folder.parent),
        "GIT_HTTP_EXPORT_ALL": "1",
        "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        "REQUEST_METHOD": request.command,
        "CONTENT_TYPE": request.headers.get("Content-Type", ""),
        "PATH_INFO": path,
        "QUERY_STRING": query,
    }
    body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
    done = subprocess.run(["git", "http-backend"], input=body, env=environment, capture_output=True)
    head, _, body = done.stdout.partition(b"\r\n\r\n")
    return Reply(body, headers=dict(line.split(": ") for line in head.decode().splitlines()))


def test_edits_deletions_and_a_force_push_are_followed(repository, mirrored):
    mirror = mirrored(repository.url)
    assert mirror.sync() == {path: text.encode() for path, text in FILES.items()}
    generation = mirror.generation
    mirror.sync()
    assert mirror.generation == generation
    repository.commit({"hr/leave.md": "30 days", "README.md": None, "copy.md": "Soup"}, "--amend")
    assert mirror.sync() == {
        "hr/leave.md": b"30 days",
        "hr/Café menu.md": b"Soup",
        "copy.md": b"Soup",
    }
    kept = {path.name for path in mirror.mirror.current.iterdir()}
    assert kept == {"files", "manifest.json", "notes-v1.json"}


def test_a_branch_a_tag_a_commit_and_a_subdirectory(repository, mirrored):
    first = repository.git("rev-parse", "HEAD")
    repository.git("tag", "--annotate", "--message=first", "v1")
    repository.git("switch", "--create", "release/2027")
    repository.commit({"hr/leave.md": "30 days", "hr-old/leave.md": "20 days"})
    for ref, days in [("v1", b"25 days"), (first, b"25 days"), ("release/2027", b"30 days")]:
        files = mirrored(f"{repository.url}@{ref}#subdirectory=hr").sync()
        assert files == {"leave.md": days, "Café menu.md": b"Soup"}
    assert "no branch or tag 2027" in mirrored(f"{repository.url}@2027").try_sync()


@pytest.mark.parametrize(("theirs", "ours"), [("sha256", "sha1"), ("sha1", "sha256")])
def test_a_repository_may_have_either_hash(tmp_path, mirrored, monkeypatch, theirs, ours):
    repository = Repository(tmp_path / "handbook.git", FILES, f"--object-format={theirs}")
    commit = repository.git("rev-parse", "HEAD")
    monkeypatch.setenv("GIT_DEFAULT_HASH", ours)
    for entry in (repository.url, f"{repository.url}@{commit}"):
        assert mirrored(entry).sync().keys() == FILES.keys()


def test_an_error_about_a_url_with_an_escaped_space_is_shown(site, mirrored):
    needs("git")
    assert "not found" in mirrored(f"git+{site.url}/team1%20docs.git").try_sync()


def test_a_repository_or_subdirectory_that_is_gone_deletes_nothing(repository, mirrored):
    mirror = mirrored(f"{repository.url}#subdirectory=hr")
    before = mirror.sync()
    moved = repository.folder.rename(repository.folder.with_name("away"))
    assert "does not appear to be a git repository" in mirror.try_sync()
    moved.rename(repository.folder)
    repository.commit({"hr/leave.md": None, "hr/Café menu.md": None})
    assert "no files in hr/" in mirror.try_sync() and mirror.files == before
    assert mirror.sync(force=True) == mirror.sync() == {}


def test_links_submodules_and_the_unwanted_are_named_and_not_fetched(
    repository, mirrored, tmp_path
):
    (tmp_path / "private.md").write_text("Not in the repository")
    (repository.folder / "link.md").symlink_to(tmp_path / "private.md")
    repository.commit({"app.py": "pass", "big.md": "x" * 200, "old/a.md": "Old", "a.zip": "Word"})
    head = repository.git("rev-parse", "HEAD")
    repository.git("update-index", "--add", "--cacheinfo", f"160000,{head},theme")
    repository.git("commit", "--message=submodule")
    repository.git("config", "uploadpack.allowFilter", "true")
    mirror = mirrored(repository.url, exclude=("old/",), max_file_bytes=100)
    assert mirror.sync().keys() == FILES.keys()
    expected = {"link.md": "ignored: a link", "theme": "ignored: a submodule", "a.zip": "failed"}
    expected |= {"app.py": "ignored", "big.md": "failed: over", "old/a.md": "ignored: matches"}
    assert {path: why[: len(expected[path])] for path, why in mirror.omitted.items()} == expected
    mirror.terms["exclude"] = ()
    assert mirror.sync()["old/a.md"] == b"Old"
    assert "max_files" in mirrored(repository.url, max_files=2).try_sync()
    assert "max_source_bytes" in mirrored(repository.url, max_bytes=100).try_sync()


def test_the_machines_hooks_and_the_repositorys_filters_do_not_run(repository, mirrored, tmp_path):
    repository.commit({".gitattributes": "*.md filter=mark eol=crlf", "a.md": "One\nTwo"})
    (tmp_path / "hooks").mkdir()
    for name in ("reference-transaction", "post-checkout"):
        (hook := tmp_path / "hooks" / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/ran")
        hook.chmod(0o700)
    settings = f'[core]\nhooksPath = {hook.parent}\n[filter "mark"]\nsmudge = {hook}'
    (tmp_path / "gitconfig").write_text(settings)
    assert mirrored(repository.url).sync()["a.md"] == b"One\nTwo"
    assert not (tmp_path / "ran").exists()


def test_files_in_lfs_are_fetched(repository, mirrored):
    needs("git-lfs")
    repository.git("lfs", "install", "--local")
    repository.commit({".gitattributes": "*.pdf filter=lfs", "terms.pdf": "%PDF-1.4 first"})
    assert repository.git("show", "HEAD:terms.pdf").startswith("version https://git-lfs")
    mirror = mirrored(repository.url)
    assert mirror.sync()["terms.pdf"] == b"%PDF-1.4 first"
    repository.commit({"terms.pdf": "%PDF-1.4 second", "README.md": "New"})
    store = (repository.folder / ".git/lfs/objects").rename(repository.folder / ".git/away")
    assert mirror.try_sync().startswith("terms.pdf: ")
    assert (mirror.files["terms.pdf"], mirror.files["README.md"]) == (b"%PDF-1.4 first", b"New")
    shutil.copytree(store, repository.folder / ".git/lfs/objects", dirs_exist_ok=True)
    assert mirror.sync()["terms.pdf"] == b"%PDF-1.4 second"


def test_credentials_in_the_url_or_from_the_machine(repository, mirrored, site, tmp_path):
    command_lines = []

    def guarded(request):
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                command_lines.extend(child.cmdline())
        if request.headers["Authorization"] != "Basic " + b64encode(b"ann:s3cr@t'$x").decode():
            return Reply(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        return smart_http(repository, request)

    def entry(credentials):
        return f"git+{site.url}/handbook.git".replace("//", f"//{credentials}")

    site.override, store = guarded, tmp_path / "credentials"
    (tmp_path / "gitconfig").write_text(f"[credential]\nhelper = store --file {store}")
    assert "needs credentials" in mirrored(entry("")).try_sync()
    refusal = mirrored(entry("ann:wrong-password@")).try_sync()
    assert "Authentication failed" in refusal and "wrong-password" not in refusal
    assert mirrored(entry("ann:s3cr%40t'$x@")).sync().keys() == FILES.keys()
    assert "fetch" in command_lines and "s3cr" not in " ".join(command_lines)
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"s3cr" in p.read_bytes()]
    store.write_text(site.url.replace("//", "//ann:s3cr%40t%27%24x@") + "\n")
    assert mirrored(entry("")).sync() == mirrored(entry("ann@")).sync() != {}


def test_a_repository_on_a_plain_file_server(repository, mirrored, site):
    repository.git("update-server-info")
    inside = repository.folder / ".git"
    files = (path for path in inside.rglob("*") if path.is_file())
    site.pages = {f"/r.git/{path.relative_to(inside)}": Reply(path.read_bytes()) for path in files}
    site.override = lambda request: site.pages.get(request.path.partition("?")[0])
    assert mirrored(f"git+{site.url}/r.git").sync().keys() == FILES.keys()


def test_ssh_is_the_machines_own_and_one_that_hangs_is_ended(
    repository, mirrored, tmp_path, monkeypatch
):
    (ssh := tmp_path / "ssh").write_text('#!/bin/sh\nfor last; do :; done; exec sh -c "$last"')
    ssh.chmod(0o700)
    (tmp_path / "gitconfig").write_text(f"[core]\nsshCommand = {ssh}")
    mirror = mirrored(f"git+ssh://git@127.0.0.1{repository.folder}@main")
    assert mirror.sync().keys() == FILES.keys()
    ssh.write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid; exec sleep 600")
    monkeypatch.setattr(programs, "SILENCE_SECONDS", 0)
    assert "no answer" in mirror.try_sync()
    pid = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


def test_a_document_links_to_its_file_on_the_host(repository, mirrored, tmp_path):
    rewrite = (
        f'[url "file://{repository.folder.parent}/"]\ninsteadOf = https://gitlab.example/team/'
    )
    (tmp_path / "gitconfig").write_text(rewrite)
    mirror = mirrored("git+https://ann:secret@gitlab.example/team/handbook.git#subdirectory=hr")
    mirror.sync()
    page = "https://gitlab.example/team/handbook/-/blob/main/hr/Caf%C3%A9%20menu.md"
    assert mirror.urls["Café menu.md"] == page


@pytest.mark.parametrize(
    ("repository", "url"),
    [
        ("https://github.com/a/b.git", "https://github.com/a/b/blob/v1/x%23.md"),
        ("ssh://git@ssh.github.com:443/a/b.git", "https://github.com/a/b/blob/v1/x%23.md"),
        ("ssh://git@gitlab.com/a/g/b", "https://gitlab.com/a/g/b/-/blob/v1/x%23.md"),
        ("https://bitbucket.org/a/b.git", "https://bitbucket.org/a/b/src/v1/x%23.md"),
        ("http://gitea.example:3000/a/b/", "http://gitea.example:3000/a/b/src/tag/v1/x%23.md"),
        ("https://git.example.com/b.git", ""),
        ("file:///srv/b.git", ""),
    ],
)
def test_each_host_has_its_form(repository, url):
    assert file_url(repository, "tag", "v1", "x#.md") == url
