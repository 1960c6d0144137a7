import errno
import os
import random
from pathlib import Path

import pytest

from cagserver.documents import FolderGone, Limits, Selection
from cagserver.documents.reader import read
from cagserver.documents.walk import snapshot, walk
from cagserver.errors import CagError

LITTER = ["~$policy.docx", ".~lock.policy.odt#", ".a.md.swp", "a.md~", "#a.md#", "Thumbs.db"]


def stamp(kb, **limits):
    return snapshot(Selection((kb.path,)), Limits(**limits))


def test_litter_is_reported_and_moves_nothing(kb):
    version, before = kb.write({"a.md": "fact"}).read().version, stamp(kb)
    kb.write(dict.fromkeys([*LITTER, ".git/HEAD", ".git/notes.md"], "litter"))
    assert (kb.read().version, stamp(kb)) == (version, before)
    ignored = {path for path, report in kb.reports.items() if report.status == "ignored"}
    assert ignored == {*LITTER, ".git/"}


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file.write_text("other"),
        lambda file: file.rename(file.with_name("b.md")),
        lambda file: file.with_name("b.md").write_text("new"),
        Path.unlink,
    ],
)
def test_each_change_moves_the_snapshot_and_the_version(kb, change):
    version, before = kb.write({"a.md": "fact"}).read().version, stamp(kb)
    change(kb.path / "a.md")
    assert hash(stamp(kb)) != hash(before)
    assert kb.read().version != version


def test_a_read_does_not_trust_times(kb, tmp_path):
    kb.write({"a.md": "25 days"}).read(cache=tmp_path / "cache")
    old = (kb.path / "a.md").stat()
    kb.write({"a.md": "30 days"})
    os.utime(kb.path / "a.md", ns=(old.st_atime_ns, old.st_mtime_ns))
    kb.read(cache=tmp_path / "cache")
    assert kb.texts == {"a.md": "30 days"}


def test_links_cause_no_loop_duplicate_or_silence(kb, tmp_path):
    kb.write({"z/real.md": "fact", ".env": "SECRET", "drafts/d.md": "SECRET"})
    (tmp_path / "kb-other").mkdir()
    (tmp_path / "kb-other/theirs.md").write_text("SECRET")
    links = {
        "file.md": ("z/real.md", "ignored: the same as z/real.md"),
        "folder/": ("z", "ignored: the same as z/"),
        "self/": (".", "ignored: the same as the folder itself"),
        "nothing.md": ("gone.md", "failed: a link that leads nowhere"),
        "loop.md": ("loop.md", "failed: a link that leads nowhere"),
        "out.md": ("../kb-other/theirs.md", "ignored: a link that leaves"),
        "up/": ("..", "ignored: a link that leaves"),
        "env.md": (".env", "ignored: a link to something hidden"),
        "draft.md": ("drafts/d.md", "ignored: matches an exclude pattern"),
    }
    for name, (target, _) in links.items():
        (kb.path / name).symlink_to(target)
    kb.read(exclude=("drafts/",))
    assert kb.texts == {"z/real.md": "fact"}
    for name, (_, outcome) in links.items():
        assert kb.outcome(name).startswith(outcome)


def test_a_kubernetes_config_map_loads_and_its_swap_is_noticed(kb):
    kb.write({"..1/a.md": "old", "..2/a.md": "new"})
    (kb.path / "..data").symlink_to("..1")
    (kb.path / "a.md").symlink_to("..data/a.md")
    before = stamp(kb)
    (kb.path / "..data").unlink()
    (kb.path / "..data").symlink_to("..2")
    kb.read()
    assert kb.texts == {"a.md": "new"}
    assert stamp(kb) != before


def test_configuration_and_state_are_never_documents(kb):
    kb.write({"a.md": "fact", "own.toml": "SECRET", "x/cag.toml": "SECRET", "state/k": "SECRET"})
    for name, target in {"1.md": "own.toml", "2.md": "x/cag.toml", "3.md": "state/k"}.items():
        (kb.path / name).symlink_to(target)
    (kb.path / "hard.md").hardlink_to(kb.path / "own.toml")
    kb.read(never=(kb.path / "own.toml", kb.path / "state"))
    assert kb.texts == {"a.md": "fact"}


def test_patterns(kb):
    kb.write(dict.fromkeys(["a.md", "b.txt", "c.py", "x/d.md", "x/keep.md", "old/e.md"], "fact"))
    kb.read(include=("*.md", "*.py"), exclude=("old/", "x/*.md", "!x/keep.md"))
    assert list(kb.texts) == ["a.md", "c.py", "x/keep.md"]
    assert kb.outcome("b.txt") == "ignored: matches no include pattern"
    assert kb.outcome("old/") == "ignored: matches an exclude pattern"


def test_several_folders_cannot_collide(kb):
    kb.write({"x/docs/a.md": "one", "y/docs/a.md": "two", "hr/a.md": "three", "hr/b.md": "no"})
    folders = tuple(kb.path / name for name in ("x/docs", "y/docs", "hr", "hr"))
    corpus = read(Selection(folders, exclude=("hr/b.md",)), Limits(), None)
    texts = {document.path: document.text for document in corpus.documents}
    assert texts == {"docs/a.md": "one", "docs-2/a.md": "two", "hr/a.md": "three"}


def test_unsupported_types_are_named(kb):
    kb.write(dict.fromkeys(["a.ppt", "b.pages", "c.zip", "d.png", "e.py"], "x")).read()
    assert [report.status for report in kb.reports.values()] == ["failed"] * 3 + ["ignored"] * 2
    assert "save it as .pptx" in kb.outcome("a.ppt")
    assert "add *.py to include" in kb.outcome("e.py")


def test_what_only_serves_a_built_site_is_ignored(kb):
    pages = ["index.html", "search/tips.html", "print.html", "assets/prices.json", "a/search.html"]
    pages += ["errors/index.html", "errors/403.html", "errors/404.html"]
    pages += ["faq/index.html", "faq/404.html", "faq/_sources/a.md", "404/index.html"]
    generated = ["404.html", "sitemap.xml", "sitemap.xml.gz", "search/search_index.json", "CNAME"]
    generated += ["genindex.html", "search.html", "_sources/a.md.txt", "_static/a.js.LICENSE.txt"]
    elsewhere = ["sitemap.xml", "404.html", "search_index.json"]
    files = [f"site/{name}" for name in [*pages, *generated, "objects.inv"]] + elsewhere

    def found(**options):
        entries = walk(Selection((kb.path,), **options), Limits())
        return {entry.path: getattr(entry, "status", "read") for entry in entries}

    kb.write(dict.fromkeys(files, "text"))
    wanted = {path for path, status in found().items() if status != "ignored"}
    assert wanted == {*elsewhere, *(f"site/{name}" for name in pages)}
    assert found(include=("*", "site/404.html"))["site/404.html"] == "read"


def test_pipes_and_odd_names_do_no_harm(kb):
    kb.write({os.fsdecode(b"caf\xe9.md"): "one", "caf\\xe9.md": "two", "a\nb.md": "three"})
    os.mkfifo(kb.path / "pipe.md")
    assert kb.read().version
    assert kb.texts == {"caf\\xe9.md": "one", "caf\\\\xe9.md": "two", "a\\x0ab.md": "three"}
    assert kb.outcome("pipe.md") == "ignored: not a regular file"


def test_an_unreadable_file_or_folder_blocks_nothing_else(kb, monkeypatch):
    kb.write({"a.md": "fact", "locked.md": "x", "locked/b.md": "x"})

    def denying(function):  # modes do not stop root, which tests may run as
        def call(path, *arguments, **options):
            if Path(path).stem == "locked":
                raise PermissionError(errno.EACCES, "Permission denied")
            return function(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", denying(os.open))
        patch.setattr(os, "scandir", denying(os.scandir))
        kb.read()
    assert list(kb.texts) == ["a.md"]
    assert kb.outcome("locked.md") == "failed: cannot be read: Permission denied"
    assert kb.outcome("locked/") == "failed: cannot be listed: Permission denied"


def test_a_missing_folder(kb):
    empty = stamp(kb)
    kb.path.rmdir()
    assert stamp(kb) != empty
    with pytest.raises(FolderGone, match="No such file"):
        kb.read()


def test_limits_are_refused_by_name(kb):
    kb.write({"a.md": "12345", "b.md": "123456", ".hidden": ""})
    kb.read(Limits(max_file_bytes=5, max_files=2))
    assert list(kb.texts) == ["a.md"]
    assert "max_file_bytes" in kb.outcome("b.md")
    with pytest.raises(CagError, match="max_files"):
        kb.read(Limits(max_files=1))
    assert stamp(kb, max_files=1) != stamp(kb)


@pytest.mark.parametrize("seed", range(10))
def test_any_web_of_links_gives_each_file_once_under_its_own_name(kb, seed):
    chance = random.Random(seed)
    names = {"/".join(chance.choices("abc", k=chance.randint(1, 4))) + ".md" for _ in range(12)}
    kb.write({name: name for name in names})
    places = [kb.path, *sorted(kb.path.rglob("*"))]
    folders = [place for place in places if place.is_dir()]
    for number in range(12):
        (chance.choice(folders) / f"{number}.md").symlink_to(chance.choice(places))
    assert len(kb.read().files) == len(names) + 12
    assert list(kb.texts.items()) == [(name, name) for name in sorted(names)]
