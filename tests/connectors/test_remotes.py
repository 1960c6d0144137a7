from pathlib import Path

import pytest

from cagserver.errors import CagError
from cagserver.settings import load_settings

URLS = [
    "https://help.example.com/",
    "git+ssh://git@example.com/a/b.git@v1",
    "rclone:drive:Policies",
]


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cag.toml"


def entry(text):
    return load_settings({"kb": [text]}).kb[0]


@pytest.mark.parametrize("url", URLS)
def test_a_url_is_the_same_in_a_flag_a_variable_and_the_file(config, monkeypatch, url):
    config.write_text(f'kb = ["docs", "{url}"]\n[tenants.a]\nkb = "{url}"')
    settings = load_settings({})
    assert (
        settings.kb
        == (config.with_name("docs"), entry(url))
        == (settings.kb[0], *settings.tenants["a"].kb)
    )
    monkeypatch.setenv("CAG_KB", url)
    assert load_settings({}).kb == (entry(url),)


@pytest.mark.parametrize("path", ["docs", "c:docs", "./rclone:a:b", "git+notes", "https", "a@b:c"])
def test_a_path_stays_a_path(path):
    assert entry(path) == Path(path)


@pytest.mark.parametrize(
    ("text", "name", "shown"),
    [
        (" HTTPS://ann:hunter2@Help.Example.com?key=hunter2\n", "help.example.com", URLS[0]),
        (
            "git+https://hunter2@example.com/a/b.git@x/y#subdirectory=/hr/",
            "b",
            "git+https://example.com/a/b.git@x/y#subdirectory=hr",
        ),
        ("git+file:///srv/handbook/.git", "handbook", "git+file:///srv/handbook/.git"),
        ("rclone:drive:", "drive", "rclone:drive:"),
        ("rclone::s3,endpoint='h:9',secret_access_key=hunter2:a/b", "b", "rclone::s3:a/b"),
    ],
)
def test_an_entry_is_named_and_shown_without_credentials(text, name, shown):
    remote = entry(text)
    assert (remote.name, str(remote)) == (name, shown)
    assert "hunter2" not in repr(remote) + remote.redact(f"Cannot reach {text}")


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com/@ann/notes",
        "https://example.com/lib@1.2.3/docs/?by=ann@example.com",
        "git+https://example.com/a/b@release/1.2",
        "git+https://box/b.git@docs.new/x",
    ],
)
def test_an_at_sign_may_be_no_password(text):
    assert str(entry(text)) == text.partition("?")[0]


def test_a_query_is_redacted_however_it_is_spelt():
    remote = entry("https://example.com/?sig=abc%2Fdef%7E")
    assert "def" not in remote.redact("Not https://example.com/a?sig=abc/def%7e, nor abc/def~.")


@pytest.mark.parametrize(
    ("text", "is_same"),
    [
        ("git+https://{}@example.com/b.git", True),
        ("git+https://{}:x-oauth-basic@example.com/b.git", True),
        ("https://example.com/?space=hr&access_token={}", True),
        ("rclone::s3,access_key_id={0},secret_access_key='{0},x={0}':bucket", True),
        ("https://example.com/?spaceKey={}&token=a", False),
        ("rclone:drive,root_folder_id={}:", False),
    ],
)
def test_a_new_token_keeps_the_mirror_and_another_place_does_not(text, is_same):
    assert (entry(text.format("old")).id == entry(text.format("new")).id) == is_same


def test_a_new_password_keeps_the_mirror_and_another_user_does_not():
    ids = [entry(f"https://{who}@example.com/").id for who in ("ann:a", "ann:b", "bob:a")]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("s3://hunter2/bucket", "rclone:REMOTE:PATH"),
        ("git@example.com:hunter2/b.git", "git+ssh://"),
        ("https://hunter2@example.com/a/b.git", "git+https://"),
        ("https://ann:hunter2/x@example.com/", "%2F"),
        ("https://ann:/hunter2@example.com/", "%2F"),
        ("git+https://ann:hunter2%0A@example.com/b", "control character"),
        ("git+ssh://ann:hunter2@example.com/b", "a key"),
        (f"https://ann:hunter2@{'é' * 70}.example/", "malformed"),
        ("git+ssh://-oOption=hunter2/b", "malformed"),
        ("git+ssh://%2Dohunter2@example.com/b", "malformed"),
        ("git+ext::hunter2", "git+https://"),
        ("git+https://example.com/b@--option=hunter2", "a branch"),
        ("git+https://example.com/b@main:refs/hunter2", "a branch"),
        ("git+https://example.com/b#subdirectory=../hunter2", "within the repository"),
        ("git+https://example.com/b#hunter2", "#subdirectory="),
        ("rclone:--config=hunter2:x", "rclone:REMOTE:PATH"),
        ("rclone::s3,endpoint=http://minio:9000,secret_access_key=hunter2:bucket", "in quotes"),
        ("rclone::webdav,url=https://example.com,pass=hunter2", "in quotes"),
        ("rclone::sftp,pass=ab:hunter2:docs", "in quotes"),
        ("git+https://AB/hunter2@host/r.git", "%2F"),
        ("git+https://ann:12/hunter2@example.com/a/b", "%2F"),
        ("https://AB/hunter2@wiki/help", "%2F"),
        ("https://hunter2?x@example.com/", "%2F"),
        ("https://hunter2#x@example.com/", "%2F"),
        ("rclone:hunter2", "rclone:REMOTE:PATH"),
    ],
)
def test_a_bad_entry_is_refused_with_the_fix_and_not_quoted(text, fix):
    with pytest.raises(CagError) as refusal:
        entry(text)
    assert fix in str(refusal.value) and "hunter2" not in str(refusal.value)
