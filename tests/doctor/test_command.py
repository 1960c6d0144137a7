"""`cag doctor`, run as a program."""

import os
import re
import subprocess

import psutil

import vllm_support
from support.model import TINY_MODEL
from support.servers import CAG, eventually, write_files, write_tenants

SERVING = ["start", "warmth", "answer", "repeat", "reload", "attention", "stop"]


def doctor(folder, variables, *arguments):
    (folder / "tmp").mkdir()
    return subprocess.Popen(
        [CAG, "doctor", *arguments],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "tmp"), "CAG_MODEL": TINY_MODEL} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def verdicts(report):
    found = re.findall(r"^(ok|warn|FAIL|skip) +(\d+ \w+|\S+)", report, re.MULTILINE)
    return {name: verdict for verdict, name in found}


def leftovers(folder):
    processes = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]
    return processes + list(folder.glob("tmp/cag-*"))


def fake_program(folder, name, script):
    path = write_files(folder / "bin", {name: f"#!/bin/sh\n{script}\n"}) / name
    path.chmod(0o755)
    return {"PATH": f"{path.parent}{os.pathsep}{os.environ['PATH']}"}


def test_it_proves_the_embedded_engine_beside_a_running_server(serve, kb, tmp_path):
    (kb / "payroll.pdf").write_bytes(b"%PDF-1.7 broken")
    write_tenants(tmp_path, {"acme": {}})
    running = serve()
    running.run(running.service.parts.expiry.upkeep())  # which else leaves its note by a timer
    before = {path: path.stat().st_mtime_ns for path in running.state.glob("*.json")}
    theirs = {"CAG_PORT": str(running.port), "CAG_URL": running.url, "CAG_ADMIN_KEY": "their-key"}
    run = doctor(tmp_path, theirs, "--engine", "embedded")
    out, err = run.communicate()
    found = verdicts(out)
    assert [found.get(name) for name in SERVING] == ["ok"] * len(SERVING), out + err
    assert (found["documents"], found["comparison"], run.returncode) == ("warn", "skip", 0)
    assert not re.search("payroll|acme|vacation|their-key", out)
    assert before == {path: path.stat().st_mtime_ns for path in running.state.glob("*.json")}
    assert (running.engine.calls, leftovers(tmp_path)) == ([], [])


def test_it_compares_shared_and_stock_attention_in_a_real_vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("p")  # short, as vLLM's sockets go under it
    small = ("--corpus-tokens", "600", "--clients", "4")
    run = doctor(folder, vllm_support.serve_environment(), *small)
    out, err = run.communicate()
    found = verdicts(out)
    assert [found.get(name) for name in SERVING] == ["ok"] * len(SERVING), out + err
    assert {"agreement", "1 client", "4 clients"} <= found.keys(), out + err
    assert (run.returncode, leftovers(folder), list(folder.glob(".cag"))) == (0, [], [])


def test_a_bad_model_fails_with_its_fix(tmp_path):
    (tmp_path / "empty").mkdir()
    run = doctor(tmp_path, {"CAG_MODEL": "empty"})
    out = run.communicate()[0]
    assert (verdicts(out), run.returncode) == ({"model": "FAIL"}, 1)
    assert "Give --model a transformers model folder" in out


def test_a_failed_start_gives_vllms_reason_without_its_secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("p")
    variables = fake_program(folder, "vllm", 'echo "ValueError: not $HF_TOKEN"; exit 1')
    variables |= {"HF_TOKEN": "hf_sesame", "CAG_VLLM_COMMAND": str(folder / "bin/vllm")}
    run = doctor(folder, variables | {"CAG_DEVICE": "cpu"}, "--engine", "vllm")
    out, err = run.communicate()
    assert re.search(r"FAIL +start .*ValueError: not \*\*\*", out), out + err
    assert "sesame" not in out + err
    assert (run.returncode, leftovers(folder)) == (1, [])


def test_no_server_is_started_on_a_card_that_is_taken(tmp_path):
    variables = fake_program(tmp_path, "nvidia-smi", "echo 8.9, 24564, 1800, 595.10, RTX 4090")
    run = doctor(tmp_path, variables, "--engine", "vllm")
    out = run.communicate()[0]
    found = verdicts(out)
    assert [found[name] for name in ("driver", "card", "start")] == ["ok", "FAIL", "skip"]
    assert ("The card is taken" in out, run.returncode) == (True, 1)


def test_a_signal_leaves_nothing_behind_but_a_report(tmp_path):
    run = doctor(tmp_path, vllm_support.serve_environment())
    eventually(lambda: list(tmp_path.glob("tmp/*/.cag/address.json")), 120)
    run.terminate()
    assert verdicts(run.communicate()[0])["doctor"] == "FAIL"
    assert (run.returncode, leftovers(tmp_path)) == (143, [])
