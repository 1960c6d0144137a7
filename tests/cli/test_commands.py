"""The commands, run as programs against a real HTTP server."""

import json
import os
import pty
import re
import subprocess

import pytest

from cagserver.cli.grading import is_right
from cagserver.keys import key_hash
from support.judging import agreeing_engine
from support.keys import entry, write_keys
from support.model import TINY_MODEL
from support.scripted import pieces, quoting
from support.servers import CAG, free_port, run_cag, write_tenants


def test_ask_streams_the_answer_and_names_its_source(serve):
    server = serve(api_key="key")
    server.engine.script = lambda call: pieces("25 days of paid vacation.\n\x1b[H")
    done = server.cag("ask", "Vacation", "days?", env={"CAG_API_KEY": "key"})
    assert (done.returncode, done.stdout) == (0, "25 days of paid vacation.\n\ufffd[H\n")
    assert "Source: leave.md, Leave" in done.stderr
    piped = server.cag("ask", "--json", input="Vacation days?\n", env={"CAG_API_KEY": "key"})
    assert json.loads(piped.stdout)["cag"]["cache"] == "exact"
    assert json.loads(piped.stdout)["id"].startswith("chatcmpl-")
    refused = server.cag("ask", "Hi")
    assert (refused.returncode, "CAG_API_KEY" in refused.stderr) == (1, True)


def test_ask_names_a_source_to_a_public_key(serve, tmp_path):
    write_keys(tmp_path, entry("site", role="public"))
    server = serve(engine=agreeing_engine())
    server.engine.script = lambda call: pieces("25 days of paid vacation.")
    done = server.cag("ask", "How much vacation?", env={"CAG_API_KEY": "site"})
    assert "Source: Leave\n" in done.stderr


def test_status_names_rounded_weights_and_reload_can_adopt_records(serve):
    server = serve()
    server.service.int8_weights = True
    assert "Weights    int8" in server.cag("status").stdout
    assert "Name the tenant that is to adopt" in server.cag("reload", "--adopt-records").stderr


def test_ask_on_a_terminal_holds_a_conversation(serve):
    server = serve()
    keyboard, terminal = pty.openpty()
    command = [CAG, "ask", "--url", server.url]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as process:
        os.write(keyboard, b"First?\nSecond?\n/new\nThird?\n\x04")
        assert process.wait(60) == 0
    assert ["First?" in call.own_text for call in server.engine.calls] == [True, True, False]


def test_text_that_the_locale_cannot_hold_is_no_crash(serve):
    server = serve()
    server.engine.script = lambda call: ["Café."]
    assert server.cag("ask", "Hi", env={"PYTHONIOENCODING": "ascii"}).stdout == "Caf\\xe9.\n"
    refused = server.cag("ask", input="Café?", encoding="cp1252")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "not UTF-8" in refused.stderr


def test_an_admin_key_file_as_an_editor_saves_it(serve):
    server = serve()
    key, file = server.admin_key, server.state / "admin.key"
    file.write_text(f"{key}\r\n", "utf-8-sig")
    assert server.cag("status").returncode == 0
    file.write_text(key, "utf-16")
    assert "no usable key" in server.cag("status").stderr


def test_reload_prints_the_changes_and_fails_aloud(serve, kb):
    server = serve()
    (kb / "travel.md").rename(kb / "trips.md")
    (kb / "leave.md").write_text("New.")
    done = server.cag("reload")
    assert done.returncode == 0
    assert done.stdout.split()[-6:] == [
        "added",
        "trips.md",
        "changed",
        "leave.md",
        "removed",
        "travel.md",
    ]
    kb.rename(kb.with_name("gone"))
    failed = server.cag("reload")
    assert (failed.returncode, str(kb) in failed.stderr) == (1, True)
    assert server.cag("status").returncode == 1


def test_the_cache_commands(serve, tmp_path):
    write_tenants(tmp_path, {"a": {}, "b": {}})
    server = serve()
    (tmp_path / "peak.txt").write_text("One?\nTwo?\none?\n")
    warm = ["cache", "warm", "peak.txt", "--like", '{"temperature": 0.7}']
    assert "several tenants" in server.cag(*warm).stderr
    assert server.cag(*warm, "--tenant", "a").stdout.startswith("2 answered, 1 already cached")
    assert [server.cache("Two?", key=k, temperature=0.7) for k in ("key-a", "key-b")] == [
        "exact",
        "miss",
    ]
    stats = json.loads(server.cag("cache", "stats", "--tenant", "a", "--json").stdout)["tenants"]
    assert [(each["requests"]["exact"], each["saved_tokens"]) for each in stats] == [(1, 5)]
    assert "Saved 5 tokens" in server.cag("cache", "stats").stdout
    assert server.cag("cache", "top", "--tenant", "a").stdout.split()[-3:] == ["1", "a", "Two?"]
    assert "a: 0 would-be hits" in server.cag("cache", "shadow").stdout
    assert server.cag("cache", "purge", "--tenant", "a").stdout == "Erased 2 answers.\n"
    assert "100%" in server.cag("status").stdout


def test_pairs_are_judged_without_a_server(tmp_path):
    (tmp_path / "pairs.csv").write_text(
        "a;b;same\n"
        "How do I reset my password?;How can I reset my password?;TRUE\n"
        "How do I enable MFA?;How do I disable MFA?;FALSE\n"
    )
    report = json.loads(run_cag(tmp_path, "cache", "pairs", "pairs.csv", "--json").stdout)
    assert (report["recall"], report["false_hit_rate"], report["different"]) == (1, 0, 1)


def test_eval_compares_the_ways_and_lists_what_each_got_wrong(serve, tmp_path):
    server = serve(focus_tokens=0)
    server.engine.script = lambda call: ["25 days"] if "$180" not in call.own_text else ["$180"]
    (tmp_path / "q.csv").write_text("question,answer\nThe hotel limit?,one eighty|180\n")
    results = json.loads(server.cag("eval", "q.csv", "--json").stdout)
    assert {way: r["accuracy"] for way, r in results.items()} == {
        "full": 0,
        "focus": 1,
        "retrieval": 1,
    }
    assert "Wrong (full): The hotel limit?" in server.cag("eval", "q.csv").stdout
    assert server.admin("top").json() == []
    server.stop()
    beyond = serve(mode="retrieval")
    beyond.engine.script = quoting(r"\$\d+")
    assert "Full mode is not available" in beyond.cag("eval", "q.csv").stdout


def test_eval_counts_what_was_declined_and_what_was_wrongly_backed(serve, tmp_path):
    server = serve(grounding="on")
    says = {"Hotel": "$180", "Pool": "I don't know.", "Leave": "I don't know."}
    server.engine.script = lambda call: [says[re.findall(r"(\w+) limit\?", call.own_text)[-1]]]
    rows = "Hotel limit?,180\nPool limit?,\nLeave limit?,25\nthe Hotel limit?,260"
    (tmp_path / "q.csv").write_text(f"question,answer\n{rows}")
    [result] = json.loads(server.cag("eval", "q.csv", "--way", "focus", "--json").stdout).values()
    names = "right", "rightly_backed", "rightly_declined", "wrong", "wrongly_backed", "declined"
    assert [result[name] for name in names] == [2, 1, 1, 1, 1, 1]


def test_eval_without_a_file_has_the_model_write_the_questions(live, tmp_path):
    saved = tmp_path / "questions.jsonl"
    done = live.cag("eval", "--limit", 2, "--way", "focus", "--max-tokens", 8, "--save", saved)
    assert "model-made questions" in done.stdout, done.stderr
    assert all(json.loads(line)["model_made"] for line in saved.read_text().splitlines())


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ("It is $1200 a year.", "1,200", True),
        ("The  Finance Director does.", "the finance director", True),
        ("是1973年10月6日。", "1973年10月6日", True),
        ("You get 25 days.", "5", False),
        ("It is 1.5 days.", "5", False),
        ("I do not know.", "no", False),
        ("Anything.", "", False),
        ("The learning budget is bigger than the referral bonus.", "referral bonus", False),
        ("The referral bonus is bigger than the learning budget.", "referral bonus", True),
        ("At a convergent boundary.", "convergent boundaries", True),
        ("It is 30 days, not 25 days.", "25 days", False),
        ("It is not in Boise but in Portland.", "Portland", True),
        ("It takes more than seven hours.", "7 hours", True),
        ("Alcohol is not reimbursed.", "not reimbursed", True),
        ("Refunds are available.", "Refunds are not available", False),
        ("You get 25 weeks.", "25 days", False),
        ("No, it is not covered.", "no", True),
        ("Yes. There is no fee.", "no", False),
        ("It has a six-cylinder engine.", "six cylinder engines", True),
        ("Twenty-five days.", "25 days", True),
        ("You get 10 days.", "0 days", False),
        ("It costs $0.00.", "$0", True),
        ("Plan B is a good one.", "Plan A", False),
        ("Choose Plan A.", "Plan A", True),
        ("It's vitamin C, I'd say.", "vitamin D", False),
        ("It is Type II.", "Type I", False),
        ("Type I is covered.", "Type I", True),
        ("T-shirts are given.", "a T-shirt", True),
        ("It is €180.", "$180", False),
        ("1. Lima\n2. Quito", "2", False),
        ("It must not exceed $180.", "180", True),
    ],
)
def test_an_expected_answer_is_matched_by_what_it_asserts(answer, expected, right):
    assert is_right(answer, [expected]) is right


@pytest.mark.parametrize(
    ("question", "answer", "right"),
    [
        ("What is not covered?", "The plan does not cover glasses.", True),
        ("What doesn't the plan cover?", "It doesn't cover glasses.", True),
        ("What is covered?", "The plan does not cover glasses.", False),
        ("What is not covered?", "It does not cover braces, rather than glasses.", False),
        ("Which is not covered, braces or glasses?", "Braces, not glasses.", False),
    ],
)
def test_a_negation_that_repeats_the_question_denies_nothing(question, answer, right):
    assert is_right(answer, ["glasses"], question) is right


def test_check_reports_every_file_without_a_server(kb, tmp_path):
    (kb / "broken.pdf").write_bytes(b"%PDF-1.7 broken")
    (kb / ".hidden").write_text("x")
    done = run_cag(tmp_path, "check", kb, "--model", TINY_MODEL, "--json")
    (tenant,) = json.loads(done.stdout)["tenants"]
    assert (done.returncode, tenant["name"], tenant["mode"]) == (1, "default", "full")
    files = {file["path"]: (file["status"], file["tokens"] > 0) for file in tenant["documents"]}
    assert files == {
        ".hidden": ("ignored", False),
        "broken.pdf": ("failed", False),
        "leave.md": ("loaded", True),
        "travel.md": ("loaded", True),
    }
    (kb / "broken.pdf").unlink()
    text = run_cag(tmp_path, "check", "--text")
    assert (text.returncode, "25 days" in text.stdout) == (0, True)
    table = run_cag(tmp_path, "check", "--model", TINY_MODEL, "--card-gb", "24").stdout
    assert "full, an estimate for a 24 GB card" in table
    assert not (tmp_path / ".cag").exists()


def test_key_new_prints_a_key_and_its_hash(tmp_path):
    _, key, _, digest = run_cag(tmp_path, "key", "new").stdout.split()
    assert digest == key_hash(key)


def test_with_no_server_a_client_says_what_to_do_and_imports_nothing_heavy(tmp_path):
    env = {"PYTHONPROFILEIMPORTTIME": "1", "CAG_PORT": str(free_port())}
    for command in ("status", "reload"):
        done = run_cag(tmp_path, command, env=env)
        assert (done.returncode, "cag serve" in done.stderr) == (3, True)
        imported = {line.split()[-1] for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "transformers", "numpy", "fastapi"}
