"""What the released server and today's are both given, and both asked."""

import json
import re
import shutil

import numpy as np
from safetensors.numpy import save_file

from support.keys import bearer
from support.model import tiny_folder
from support.servers import Process, user

QUESTION = "How many days of leave does a xylophonist get?"
"""Its rare word shows wherever it is still stored."""
VLLM_TOKENS = {"acme": list(range(40)), "initech": list(range(100, 140))}
VLLM_BLOCK = 16


def write_model(folder):
    """The same random weights each time, and so few that their KV is small enough to keep."""
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_folder() / name, folder)
    config = json.loads((tiny_folder() / "config.json").read_text())
    config |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    square = ["self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj"]
    layer = dict.fromkeys([*square, "mlp.down_proj"], (32, 32))
    layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (16, 32))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (32,))
    shapes = {f"layers.{n}.{name}": shape for n in (0, 1) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], 32), "norm": (32,)}
    draw = np.random.RandomState(0)  # unlike a Generator, it never changes between releases
    weights = {
        f"model.{name}.weight": draw.uniform(-1, 1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")


def start(folder, **variables):
    return Process(folder, env={"CAG_MODEL": ""} | variables).wait_until_ready()


def ask(server, tenant, question=QUESTION, **more):
    return server.ask(question, key=f"key-{tenant}", max_tokens=8, **more)


def has_vectors(server):
    return all(tenant["retrieval"] != "bm25" for tenant in server.status()["tenants"])


def names_in_replies(server):
    """Every field of every documented route, and every metric."""
    key, question = bearer("key-acme"), "What is the hotel limit?"
    request = {"messages": user(question), "max_tokens": 8}
    replies = {
        "chat": server.http.post("/v1/chat/completions", json=request, headers=key),
        "responses": server.http.post(
            "/v1/responses", json={"input": question, "max_output_tokens": 8}, headers=key
        ),
        "search": server.http.post("/v1/search", json={"query": question}, headers=key),
        "models": server.http.get("/v1/models", headers=key),
        "documents": server.http.get("/v1/documents", headers=key),
        "document": server.http.get("/v1/documents/leave.md", headers=key),
        "warm": server.admin("warm", {"tenant": "acme", "request": request}),
        "status": server.admin("status"),
        "top": server.admin("top"),
        "shadow": server.admin("shadow"),
        "reload": server.admin("reload", {}),
        "purge": server.admin("purge", {"tenant": "acme", "question": question}),
    }
    names = {f"header {name}" for name in replies["chat"].headers}
    for route, reply in replies.items():
        assert reply.status_code == 200, reply.text
        names |= set(_fields(reply.json(), route))
    metrics = server.http.get("/metrics", headers=bearer("key-metrics")).text
    return names | set(re.findall(r"^# TYPE (cag_.*)", metrics, re.MULTILINE))


def _fields(value, path):
    yield path
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, path)
    # The keys of these two are what has happened so far, and not fields.
    elif isinstance(value, dict) and not path.endswith((".counts", ".cold_starts")):
        for name, item in value.items():
            yield from _fields(item, f"{path}.{name}")
