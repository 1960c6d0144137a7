"""Runs release 0.2.0 and keeps what it stored in 0.2.0.zip, as a checkout may lack its source.

git worktree add ../released bb30cec
.venv/bin/pip install --no-deps --target ../released/server bm25s==0.3.18
PYTHONPATH=tests .venv/bin/python -m upgrade.make ../released/server
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from redis import Redis as RedisClient

from cagserver.keys import key_hash
from support.servers import Redis, eventually, write_files
from upgrade import deployment

LEAVE = "# Leave\n\nEmployees get 25 days of paid vacation per year.\n"
FILES = {
    "common/leave.md": LEAVE,
    "acme/leave.md": LEAVE,
    "acme/drafts/plan.md": "Not yet.\n",
    "acme/expenses.html": "<h1>Expenses</h1><p>The hotel limit is $150 per night.</p>",
    "globex/leave.md": LEAVE,
    "globex/merger.html": "<h1>Merger</h1><p>We are buying Zorvath.</p>",
    "initech/office.html": "<h1>Office</h1><p>The stapler is in Quuxville.</p>",
    "cag.toml": f"""\
instructions = "Answer from the documents only."
exclude = ["drafts/"]
model = "model"
device = "cpu"
dtype = "float32"
kv_bytes = 4_000_000
metrics_key = "key-metrics"
cache_ttl = 3e9  # a century, so that nothing here goes by expiring

[tenants.acme]
kb = "acme"
keys = ["{key_hash("key-acme")}"]

[tenants.globex]
kb = "globex"
keys = ["{key_hash("key-globex")}"]
cache_never = ["(?i)salary"]

[tenants.initech]
kb = ["initech", "common"]
keys = ["{key_hash("key-initech")}"]
""",
}
DESCRIBE = """
import json
from typer.main import get_command
from cagserver import __version__
from cagserver.cli import app
from cagserver.settings import Settings

def options(command, name):
    for child_name, child in getattr(command, "commands", {}).items():
        yield from options(child, [*name, child_name])
    yield name, [o for p in command.params for o in p.opts + p.secondary_opts if o[0] == "-"]

assert __version__ == "0.2.0"
defaults = {name: field.default for name, field in Settings.model_fields.items()}
commands = list(options(get_command(app), []))
print(json.dumps({"defaults": defaults, "commands": commands}, default=str))
"""
# Only vLLM on a card writes blocks. The release names the folder and the files, which are empty.
LAY_OUT_VLLM_KV = f"""
from pathlib import Path
from cagserver.engines.vllm.offload import Offload, block_names

Offload(root := Path(".cag/kv/vllm"), "maker", 1).prepare()
(store := next(root.iterdir()) / "model").mkdir()
(store / "config.json").write_text('{{"tokens_per_hash": {deployment.VLLM_BLOCK}}}')
for salt, tokens in {deployment.VLLM_TOKENS}.items():
    (store / salt).mkdir()
    for name in block_names(salt, tokens, {deployment.VLLM_BLOCK}):
        (store / salt / f"{{name}}.bin").touch()
"""


def fill_caches(server):
    eventually(lambda: deployment.has_vectors(server), 300)
    for tenant in ("acme", "globex", "initech"):
        served = [deployment.ask(server, tenant).headers["x-cag-cache"] for _ in range(2)]
        assert served == ["miss", "exact"]
    deployment.ask(server, "acme", f"Hello! {deployment.QUESTION} Thanks.")
    eventually(lambda: "Thanks" in server.admin("shadow").text, 300)


def use_sqlite(folder, released):
    server = deployment.start(folder, **released)
    try:
        # An edited document moves to the end of the prompt, which the order note records.
        edited = FILES["acme/expenses.html"].replace("150", "180")
        write_files(folder, {"acme/expenses.html": edited})
        server.reload()
        names = deployment.names_in_replies(server)
        fill_caches(server)
        return names
    finally:
        server.stop()


def use_redis(folder, released):
    redis = Redis(folder)
    try:
        server = deployment.start(folder, CAG_REDIS_URL=redis.url, **released)
        try:
            server.admin("purge", {})  # which leaves a key of its own
            fill_caches(server)
        finally:
            server.stop()
        with RedisClient.from_url(redis.url) as client:
            return {key.decode(): value_of(key, client) for key in sorted(client.keys())}
    finally:
        redis.stop()


def value_of(key, client):
    """Not by DUMP, which an older Redis cannot restore."""
    if client.type(key) == b"string":
        return client.get(key).hex()
    return {member.decode(): rank for member, rank in client.zrange(key, 0, -1, withscores=True)}


def make(folder, source):
    released = {"PYTHONPATH": str(source)}

    def run(code):
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, cwd=folder, env=os.environ | released)

    described = json.loads(run(DESCRIBE))
    deployment.write_model(write_files(folder, FILES) / "model")
    described["names"] = sorted(use_sqlite(folder, released))
    described["redis"] = use_redis(folder, released)
    run(LAY_OUT_VLLM_KV)
    (folder / "released.json").write_text(json.dumps(described, indent=1))
    shutil.rmtree(folder / "model")
    for log in folder.glob("*.log"):
        log.unlink()
    shutil.make_archive(str(Path(__file__).with_name("0.2.0")), "zip", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder), Path(sys.argv[1]).resolve())
