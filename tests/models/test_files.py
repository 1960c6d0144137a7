import json
from fnmatch import fnmatch

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from cagserver.models.files import GIB, default_model, fetch, stored_bytes

SMALL = ["config.json", "params.json", "tekken.json"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
CONSOLIDATED = ["consolidated.safetensors"]


@pytest.mark.parametrize(
    ("offered", "mistral_format", "downloaded"),
    [
        (CONSOLIDATED + SHARDS, False, SHARDS),
        (CONSOLIDATED + SHARDS, True, CONSOLIDATED + SHARDS),
        (CONSOLIDATED, False, CONSOLIDATED),
    ],
)
def test_mistrals_second_copy_of_the_weights_comes_only_when_needed(
    tmp_path, monkeypatch, offered, mistral_format, downloaded
):
    def hub(name, allow_patterns, ignore_patterns, local_files_only):
        if local_files_only and not any(tmp_path.iterdir()):
            raise LocalEntryNotFoundError("not in the cache")
        for file in [] if local_files_only else SMALL + offered:
            allowed = any(fnmatch(file, pattern) for pattern in allow_patterns)
            if allowed and not any(fnmatch(file, pattern) for pattern in ignore_patterns):
                (tmp_path / file).touch()
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", hub)
    fetch("mistralai/some-model", weights=False)
    folder = fetch("mistralai/some-model", weights=True, mistral_format=mistral_format)
    assert sorted(path.name for path in folder.glob("*.safetensors")) == downloaded


def test_the_size_of_the_weights_is_the_indexs_until_every_shard_is_there(tmp_path):
    assert stored_bytes(tmp_path) is None
    index = {"metadata": {"total_size": 1000}, "weight_map": dict(zip("ab", SHARDS, strict=True))}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    sizes = []
    for name in CONSOLIDATED + SHARDS:
        (tmp_path / name).write_bytes(bytes(300))
        sizes.append(stored_bytes(tmp_path))
    assert sizes == [1000, 1000, 600]


@pytest.mark.parametrize(("gib", "size"), [(11, "0.6B"), (15, "1.7B"), (24, "4B")])
def test_the_default_model_fits_its_card_in_float32(gib, size):
    assert default_model(gib * GIB, "embedded", float32=True).startswith(f"Qwen/Qwen3-{size}")
