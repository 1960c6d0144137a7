import pytest

from cagserver.errors import CagError
from cagserver.settings import load_settings


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cag.toml"


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    config.write_text('port = 1\nhost = "file"\nmodel = "file"')
    monkeypatch.setenv("CAG_PORT", "2")
    monkeypatch.setenv("CAG_HOST", "variable")
    settings = load_settings({"port": 3, "host": None})
    assert (settings.port, settings.host, settings.model) == (3, "variable", "file")


def test_paths_in_the_file_are_relative_to_it(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/x.toml").write_text('[tenants.a]\nkb = ["one", "/two"]')
    settings = load_settings({"config": "etc/x.toml"})
    assert list(map(str, settings.tenants["a"].kb)) == [f"{tmp_path}/etc/one", "/two"]
    assert settings.state_dir == tmp_path / "etc/.cag"


def test_tenants_inherit_what_they_do_not_set(config):
    config.write_text('cache_ttl = 5\n[tenants.a]\nkb = "a"\n[tenants.b]\nkb = "b"\ncache_ttl = 9')
    tenants = load_settings({}).resolved_tenants()
    assert (tenants["a"].cache_ttl, tenants["b"].cache_ttl) == (5, 9)


def test_a_tenants_list_never_lifts_a_bar_set_for_all(config):
    lists = 'exclude = "{0}"\ncache_never = "{0}"\ncache_headers = "{0}"\ninclude = "{0}"\n'
    config.write_text(lists.format("all") + '[tenants.a]\nkb = "a"\n' + lists.format("own"))
    tenant = load_settings({}).resolved_tenants()["a"]
    barred = tuple(each.pattern for each in tenant.cache_never)
    assert tenant.exclude == tenant.cache_headers == barred == ("all", "own")
    assert tenant.include == ("own",)


@pytest.mark.parametrize(
    ("value", "parsed"), [("[a-z]*.md", ("[a-z]*.md",)), ('["a", "b"]', ("a", "b")), ("", ())]
)
def test_a_list_in_a_variable(monkeypatch, value, parsed):
    monkeypatch.setenv("CAG_EXCLUDE", value)
    assert load_settings({}).exclude == parsed


def test_a_file_as_notepad_saves_it(config):
    config.write_bytes('\ufeffinstructions = "Café"\r\nport = 9\r\n'.encode())
    assert load_settings({}).instructions == "Café"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("prot = 1", "prot.*port"),
        ("focus-tokens = 1", "focus-tokens.*focus_tokens"),
        ('[tenants.a]\nkb = "a"\nkey = []', "tenants.a.key.*keys"),
        ('[tenant.a]\nkb = "a"', "tenant.*tenants"),
        ('[tenants.a]\nkb = "a"\nport = 1', "whole server"),
        ("[tenants.a]\nkeys = []", "no folder"),
        ('[tenants."../a"]\nkb = "a"', r"\.\./a"),
        ('cache_never = ["("]', "cache_never"),
        ('cache_never = ["\\bssn"]', "single quotes"),
        ('exclude = "hr/*, secret/*"', "write a list"),
        ('kb = ""', "empty"),
        ('mode = "ful"', "mode.*'full'"),
        ("cache_ttl = inf", "cache_ttl"),
        ("cache_ttl = true", "cache_ttl.*number"),
        ("kv_bytes = true", "kv_bytes.*number"),
        ('api_key = " "', "api_key"),
        ('api_key = "“pasted”"', "api_key.*curly"),
        ('exclude = ["./drafts/"]', "exclude.*no ./"),
        ("exclude = ['hr\\secret']", "exclude.*with /"),
        ('exclude = ["hr\\temp"]', "exclude.*with /"),
        ('kb = "C:\\temp"', "kb.*single quotes"),
        ('kb = "C:\\docs"', "line 1.*backslashes"),
    ],
)
def test_a_mistake_is_named(config, text, named):
    config.write_text(text)
    with pytest.raises(CagError, match=named):
        load_settings({})


def test_a_key_in_place_of_its_hash_is_refused_and_not_repeated(config):
    config.write_text('[tenants.a]\nkb = "a"\nkeys = ["cag-secret"]')
    with pytest.raises(CagError, match="cag key new") as raised:
        load_settings({})
    assert "secret" not in str(raised.value)


def test_a_misspelt_variable_is_named_but_an_orchestrators_is_not(monkeypatch):
    monkeypatch.setenv("CAG_SERVICE_HOST", "x")
    load_settings({})
    monkeypatch.setenv("CAG_APIKEY", "x")
    with pytest.raises(CagError, match=r"CAG_APIKEY.*CAG_API_KEY"):
        load_settings({})


def test_a_named_file_must_exist():
    with pytest.raises(CagError, match=r"missing\.toml"):
        load_settings({"config": "missing.toml"})


def test_a_flag_wins_over_a_tenants_table(monkeypatch):
    monkeypatch.setenv("CAG_TENANTS", '{"a": {"kb": "~/a", "semantic": "on", "mode": "full"}}')
    tenant = load_settings({"semantic": "off"}).resolved_tenants()["a"]
    assert (tenant.semantic, tenant.mode, tenant.kb[0].is_absolute()) == ("off", "full", True)
