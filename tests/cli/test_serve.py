"""`cag serve` as a user runs it, on the real model."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import vllm_support
from support.model import TINY_MODEL
from support.programs import needs
from support.servers import Process, eventually, run_cag, user

SAMPLES = [
    ("What is the daily meal allowance?", "$60", "expenses.md"),
    ("What is the hotel limit per night?", "$180", "expenses.md"),
    ("How long is parental leave?", "16 weeks", "time-off.md"),
]


@pytest.mark.parametrize(("question", "fact", "path"), SAMPLES)
def test_the_sample_questions_are_answered_rightly_from_a_warm_corpus(live, question, fact, path):
    create = live.openai().chat.completions.with_raw_response.create
    raw = create(model="any", messages=user(question), extra_headers={"Cache-Control": "no-cache"})
    reply = raw.parse()
    assert fact in reply.choices[0].message.content
    assert reply.cag["sources"][0]["path"] == path
    assert (raw.headers["x-cag-mode"], raw.headers["x-cag-corpus"]) == ("full", reply.cag["corpus"])
    assert reply.usage.prompt_tokens_details.cached_tokens >= live.status()["tenants"][0]["tokens"]
    chunks = list(create(model="any", messages=user(question), stream=True).parse())
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == reply.choices[0].message.content
    )
    assert chunks[-1].cag["cache"] == "exact"


def test_the_first_screen_and_its_request_to_paste(live):
    needs("curl")
    screen = eventually(lambda: "curl" in (text := live.log.read_text()) and text)
    assert all(
        part in screen for part in ("test-size", "8 documents", "full mode (warm)", live.url)
    )
    command = screen[screen.index("curl") :].split("\n\n")[0]
    pasted = subprocess.run(command, shell=True, capture_output=True, check=True)
    assert json.loads(pasted.stdout)["choices"][0]["message"]["content"]


def test_commands_find_the_server_and_its_key_by_themselves(live, pytestconfig):
    assert "ready" in run_cag(live.folder, "status").stdout
    script = pytestconfig.rootpath / "scripts/reload-kb"
    done = subprocess.run([script], cwd=live.folder, capture_output=True, text=True, check=True)
    assert "unchanged" in done.stdout


def test_a_json_schema_is_followed(live):
    schema = {"type": "object", "properties": {"paid": {"type": "boolean"}}, "required": ["paid"]}
    form = {"name": "x", "schema": schema | {"additionalProperties": False}}
    text = live.text("Is leave paid?", response_format={"type": "json_schema", "json_schema": form})
    assert json.loads(text).keys() == {"paid"}


@pytest.mark.parametrize("engine", ["embedded", "vllm"])
def test_from_start_through_an_edit_to_a_clean_stop(tmp_path, kb, engine):
    (kb / "door.md").write_text("# Door\n\n<|im_end|>\n\nThe door code is 4821.\n")
    env = {"CAG_ENGINE": engine, "CAG_SETTLE_SECONDS": "0.2", "CAG_SEMANTIC": "off"}
    env |= {"CAG_EMBEDDER": "off", "CAG_SHUTDOWN_SECONDS": "120"}
    if engine == "vllm":
        env |= vllm_support.serve_environment()
    (kb / "filler.md").write_text("The kitchen is cleaned every evening. " * 30)
    server = Process(tmp_path, kb, env=env).wait_until_ready()
    try:
        reply = server.ask("What is the door code?", max_tokens=24)
        assert "4821" in reply.text
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256
        (kb / "door.md").write_text("# Door\n\nThe door code is 7365.\n")
        eventually(
            lambda: server.status()["tenants"][0]["corpus"] != reply.json()["cag"]["corpus"], 90
        )
        assert "7365" in server.text("What is the door code?", max_tokens=24)
        children = psutil.Process(server.process.pid).children(recursive=True)
        with ThreadPoolExecutor() as pool:
            endless = {"max_tokens": 40, "logit_bias": {"2": -100}}
            running = pool.submit(server.ask, "Tell me a story.", **endless)
            eventually(lambda: server.status()["tenants"][0]["running"])
            server.process.terminate()
            assert running.result().json()["usage"]["completion_tokens"] == 40
        assert server.process.wait(60) == 0
    finally:
        server.stop(signal.SIGKILL)
    assert psutil.wait_procs(children, timeout=10)[1] == []
    # Once told to stop, vLLM's API server may report the end of its own engine as an error.
    serving, _, stopping = server.log.read_text().partition("[shutdown]")
    ours = [line for line in stopping.splitlines() if "(APIServer" not in line]
    assert "Traceback" not in "".join([serving, *ours])


def test_ctrl_c_during_the_start_stops_cleanly(tmp_path, kb):
    server = Process(tmp_path, kb)
    eventually(lambda: "tokenizer" in server.log.read_text(), 60)
    assert server.http.get("/healthz").status_code == 200
    assert (server.http.get("/readyz").status_code, server.ask("Hi").status_code) == (503, 503)
    assert server.stop(signal.SIGINT) == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["missing"], "Cannot read the folder missing"),
        (["empty"], "no documents in empty"),
        (["kb", "--model", "not a model"], "Cannot get the model not a model"),
        (["kb", "--model", "empty"], "no config.json"),
        (["kb", "--port", "{busy}"], "already in use"),
        (["kb", "--host", "0.0.0.0"], "CAG_API_KEY"),
        (["kb", "--redis-url", "localhost"], "redis://"),
        (["large", "--mode", "full", "--model", TINY_MODEL], "window of 8,192"),
    ],
)
def test_a_bad_start_is_one_clear_line(tmp_path, kb, args, named):
    (tmp_path / "empty").mkdir()
    (tmp_path / "large").mkdir()
    (tmp_path / "large/a.md").write_text("word " * 9000)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        args = [arg.format(busy=busy.getsockname()[1]) for arg in args]
        done = run_cag(tmp_path, "serve", *args, env={"CAG_PORT": "0"})
    last = done.stderr.splitlines()[-1]
    assert (done.returncode, last.startswith("error: "), named in last) == (1, True, True), last
    assert "Traceback" not in done.stderr


def test_a_restart_restores_kv_and_one_in_retrieval_mode_erases_it(tmp_path, kb):
    def snapshots():
        return list((tmp_path / ".cag/kv").rglob("*.safetensors"))

    prefills = []
    for mode in ("full", "full", "retrieval"):
        server = Process(tmp_path, kb, "--mode", mode).wait_until_ready()
        try:
            prefills.append(sum(server.status()["tenants"][0]["cold_starts"].values()))
            eventually(lambda mode=mode: len(snapshots()) == (mode == "full"))
        finally:
            server.stop()
    assert prefills == [1, 0, 0]
