"""Flags, checked against the source of the release that we ship; failures; the disk's limit."""

import ast
import hashlib
import json
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import cbor2
import pytest

import vllm_support
from cagserver.engines.protocol import Prefix
from cagserver.engines.vllm import failures
from cagserver.engines.vllm.card import Card
from cagserver.engines.vllm.launch import GIB, VllmOptions, arguments, flag_value, spare_memory
from cagserver.engines.vllm.offload import Offload, block_names
from engines.conversations import answer


@pytest.fixture(scope="module")
def shipped():
    """Reads a source file of the pinned vLLM."""
    with zipfile.ZipFile(vllm_support.shipped_wheel()) as wheel:
        yield lambda path: wheel.read(f"vllm/{path}").decode()


def fields(source):
    classes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)]
    members = [member for node in classes for member in node.body]
    return {member.target.id for member in members if isinstance(member, ast.AnnAssign)}


def strings(source):
    return {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}


def test_the_shipped_release_defines_every_flag_and_key(shipped, tmp_path):
    (tmp_path / "config.json").write_text('{"vision_config": {}}')
    options = VllmOptions(kv_bytes=GIB, drafts=True)
    line = arguments(tmp_path, Path("socket"), options, Card(12 * GIB, 12 * GIB))
    line += Offload(tmp_path, "", GIB).arguments(GIB)
    frontend = fields(shipped("entrypoints/common/cli_args.py"))
    defined = strings(shipped("engine/arg_utils.py"))
    defined |= {"--" + name.replace("_", "-") for name in frontend}
    flags = {part for part in line if part.startswith("--")}
    assert "--kv-transfer-config" in flags
    assert flags <= defined

    def value(flag):
        return line[line.index(flag) + 1]

    drafts, transfer = map(json.loads, map(value, ("--speculative-config", "--kv-transfer-config")))
    assert set(drafts) <= fields(shipped("config/speculative.py"))
    assert set(transfer) <= fields(shipped("config/kv_transfer.py"))
    assert value("--prefix-caching-hash-algo") in strings(shipped("config/cache.py"))
    specs = [
        shipped(f"v1/kv_offload/{name}.py") for name in ("factory", "cpu/spec", "tiering/spec")
    ]
    extra = transfer["kv_connector_extra_config"]
    assert {*extra, extra["spec_name"]} <= set().union(*map(strings, specs))


async def test_the_shipped_release_defines_every_request_field(shipped, server, attach):
    await answer(await attach(), Prefix("owner"), logit_bias=((1, 1),), json_schema="{}")
    assert set(server.bodies[0]) <= fields(shipped("entrypoints/openai/completion/protocol.py"))
    labels = {"kv_cache_size_tokens", "effective_attention_block_size"}
    assert labels <= fields(shipped("config/cache.py"))


def test_the_shipped_release_has_the_names_that_we_set_and_read(shipped):
    variables = {"VLLM_MAX_STOP_STRINGS", "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"}
    assert variables <= strings(shipped("envs.py"))
    assert "vllm_offload_" in strings(shipped("v1/kv_offload/cpu/shared_offload_region.py"))
    assert {"config.json", "tokens_per_hash"} <= strings(shipped("v1/kv_offload/file_mapper.py"))
    metrics = shipped("distributed/kv_transfer/kv_connector/v1/offloading/metrics.py")
    assert "vllm:kv_offload_config_info" in strings(metrics)
    assert "cpu_kv_cache_size_tokens" in fields(shipped("v1/kv_offload/cpu/common.py"))


def test_block_names_are_those_that_vllm_computes(shipped):
    program = """
from types import SimpleNamespace
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core import kv_cache_utils as kv
kv.init_none_hash(sha256_cbor)
request = SimpleNamespace(mm_features=[], lora_request=None, prompt_embeds=None, cache_salt="salt")
parent = None
for start in (0, 16):
    extra, _ = kv.generate_block_hash_extra_keys(request, start, start + 16, 0)
    parent = kv.hash_block_tokens(sha256_cbor, parent, range(start, start + 16), extra)
    print(parent.hex())
"""
    python = Path(vllm_support.executable()).with_name("python")
    printed = subprocess.check_output([python, "-c", program], text=True).split()
    assert list(block_names("salt", tuple(range(40)), 16)) == printed[-2:]
    assert {"vllm-none-hash", "cache_salt"} <= strings(shipped("v1/core/kv_cache_utils.py"))


def store(root, names, hashed_tokens, limit_bytes=GIB):
    """An offload folder with these blocks, of ten bytes each."""
    offload = Offload(root, "maker", limit_bytes)
    offload.prepare()
    [folder] = root.iterdir()
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps({"tokens_per_hash": hashed_tokens}))
    for name in [*names, "unknown"]:
        (folder / f"{name}.bin").write_bytes(bytes(10))
    return offload


def test_the_disk_limit_drops_a_prefixs_tail_first(tmp_path):
    names = list(block_names("salt", tuple(range(64)), 16))
    offload = store(tmp_path, names, 16, limit_bytes=25)
    offload.sweep([("a", "salt", tuple(range(64))), ("a", "salt", tuple(range(16)))], ())
    assert {file.stem for file in tmp_path.rglob("*.bin")} == set(names[:2])


@pytest.mark.parametrize("lookahead", [0, 1, 3])
def test_the_sweep_keeps_blocks_however_the_shipped_release_hashes(shipped, tmp_path, lookahead):
    source = ast.parse(shipped("v1/core/kv_cache_utils.py"))
    [hasher] = [
        node for node in source.body if getattr(node, "name", "") == "get_request_block_hasher"
    ]
    ids = list(range(1000, 1600))

    def digest(value):
        return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()

    def extra_keys(request, start, *_):
        return None if start else [("cache_salt", "salt")], 0

    scope = {
        "generate_block_hash_extra_keys": extra_keys,
        "generate_lookahead_block_hash_extra_keys": extra_keys,
        "token_slice": lambda tokens, start, end: tokens[start:end],
        "hash_block_tokens": lambda hash_, parent, *rest: hash_(
            (parent or hash_("vllm-none-hash"), *rest)
        ),
    }
    exec(f"from __future__ import annotations\n{ast.unparse(hasher)}", scope)
    request = SimpleNamespace(block_hashes=[], mm_features=[], num_tokens=len(ids))
    request.all_token_ids = request._all_token_ids = ids
    hashes = scope[hasher.name](64, digest, lookahead)(request)
    names = [each.hex() for each in hashes[3::4]]  # of blocks that span four hashes
    store(tmp_path, names, 64).sweep([("a", "salt", tuple(ids))], ())
    assert {file.stem for file in tmp_path.rglob("*.bin")} == set(names) != set()


def test_staging_beside_unified_memory_comes_out_of_what_vllm_leaves():
    card = Card(100 * GIB, 90 * GIB, unified_memory=True)
    assert spare_memory(VllmOptions(), card) == 20 * GIB


@pytest.mark.parametrize(
    ("card", "share", "narrow_batch"),
    [
        (Card(12 * GIB, 11 * GIB), "0.83", True),
        (Card(80 * GIB, 80 * GIB), "0.9", False),
        (Card(120 * GIB, 115 * GIB, unified_memory=True), "0.7", False),
    ],
)
def test_flags_follow_the_card(tmp_path, card, share, narrow_batch):
    line = " ".join(arguments(tmp_path, Path("socket"), VllmOptions(), card))
    assert f"--gpu-memory-utilization {share} " in line
    assert "--max-model-len -1 " in line
    assert ("--max-num-seqs" in line) == narrow_batch
    assert "--speculative-config" not in line


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--kv-cache-dtype fp8", "--kv-cache-dtype", "fp8"),
        ("--kv_cache_dtype=fp8_e5m2", "--kv-cache-dtype", "fp8_e5m2"),
        ("--kv-cache-dtype-skip-layers 0", "--kv-cache-dtype", None),
        ("-tp 2 -dp 4", "--tensor-parallel-size", "2"),
        ("--pipeline-parallel-size 3", "-pp", "3"),
        ("--data-parallel-size 2 -dp=4 -dpl 1", "--data-parallel-size", "4"),
        ("--max-model-len -1", "--max-model-len", "-1"),
        ("--enforce-eager -tp 2", "--enforce-eager", ""),
        ("--enforce-eager", "--enforce-eager", ""),
        ("-cc.cudagraph_mode=NONE", "--compilation-config.cudagraph_mode", "NONE"),
    ],
)
def test_a_flag_is_read_as_vllm_reads_it(line, name, value):
    assert flag_value(line.split(), name) == value


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("RuntimeError: Failed to infer device type, please set", "install the NVIDIA driver"),
        ("RuntimeError: The NVIDIA driver on your system is too old", "Update the NVIDIA driver"),
        ("RuntimeError: the provided PTX was compiled with an unsupported toolchain", "595"),
        ("OSError: libc.so.6: version `GLIBC_2.30' not found", "glibc 2.31"),
        ("huggingface_hub.errors.GatedRepoError: 401 Client Error.", "HF_TOKEN"),
        ("ValueError: Free memory is less than desired GPU memory utilization", "memory share"),
        ("ValueError: No available memory for the cache blocks.", "smaller or quantised"),
        ("vllm: error: unrecognized arguments: --fast", "extra arguments"),
        ("KeyError: 'something new'", "It said:"),
    ],
)
def test_failures_are_explained_by_their_cause(line, advice):
    log = [
        f"(EngineCore pid=7) ERROR 01-02 09:35:03 [core.py:906] {line}",
        "(APIServer pid=6) RuntimeError: Engine core initialization failed.",
        "vLLM exited with status 1",
    ]
    explanation = failures.explain(log)
    assert advice in explanation
    assert explanation.endswith(f"It said: {line}")
