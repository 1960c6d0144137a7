"""Supervision, with a scripted program in the place of `vllm`."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pydantic import ValidationError

from cagserver.api.openai.chat import ChatRequest
from cagserver.engines.protocol import Prefix, Sampling
from cagserver.engines.vllm.guardian import GRACE_SECONDS
from cagserver.errors import CagError, Unavailable
from engines.conversations import answer, read_only_disk, until

PREFIX = Prefix("owner", tuple(range(100)))


def staged(transfer):
    return list(Path("/dev/shm").glob(f"vllm_offload_{transfer['engine_id']}*"))


async def test_it_runs_privately_and_stops_with_us(box, monkeypatch, caplog):
    monkeypatch.setenv("CAG_ADMIN_KEY", "secret")
    monkeypatch.setenv("cag_api_key", "secret")
    caplog.set_level(logging.INFO)
    engine = await box.start(extra_args=("--max-num-seqs", "7", "--uds", "elsewhere"))
    folder, environment = Path(box.flag("--uds")).parent, box.launches[0]["environment"]
    assert folder.stat().st_mode & 0o777 == 0o700
    assert (box.flag("--gpu-memory-utilization"), box.flag("--max-num-seqs")) == ("0.79", "7")
    assert environment["VLLM_NO_USAGE_STATS"] == "1"
    assert 0 < int(environment["VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"]) < GRACE_SECONDS
    assert not {"CAG_ADMIN_KEY", "cag_api_key"} & set(environment)
    assert "A line of vLLM's log" in caplog.text
    await engine.close()
    await until(lambda: not box.survivors())
    assert not folder.exists()


async def test_it_does_not_outlive_a_killed_server(box):
    program = f"""
import asyncio, pathlib, sys
from cagserver.engines.vllm.engine import VllmEngine
from cagserver.engines.vllm.launch import VllmOptions
async def main():
    kv = pathlib.Path({str(box.folder / "kv")!r})
    options = VllmOptions(**{box.options!r}, offload_folder=kv)
    await VllmEngine.start(pathlib.Path({str(box.model)!r}), options)
    print({{"torch", "vllm"}} & set(sys.modules), flush=True)
    await asyncio.sleep(600)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as server:
        imported = server.stdout.readline()
        running, files = box.survivors(), staged(box.transfer)
        server.kill()
    assert (imported, len(running), len(files)) == (b"set()\n", 2, 2)
    await until(lambda: not box.survivors() and not staged(box.transfer))
    assert not Path(box.flag("--uds")).parent.exists()


async def test_a_cancelled_start_leaves_nothing(box):
    starting = asyncio.create_task(box.start(probe_seconds=10))
    await until(lambda: (box.folder / "launches").exists() and box.launches)
    starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled()
    await until(lambda: not box.survivors())


async def test_a_failed_start_is_one_line(box):
    (box.folder / "failure").write_text(
        "Traceback:\n  ...\ntorch.OutOfMemoryError: CUDA out of memory"
    )
    with pytest.raises(CagError, match=r"\AvLLM could not start. The model does not fit.*\Z"):
        await box.start()
    await until(lambda: not box.survivors())
    with pytest.raises(CagError, match="There is no no-such-vllm command"):
        await box.start(command="no-such-vllm")


async def test_it_is_restarted_until_it_stays_up(box):
    engine = await box.start()
    identity = engine.identity
    await engine.warm(PREFIX)
    (box.folder / "failure").write_text("RuntimeError: about another tenant")
    os.kill(box.launches[0]["pids"][0], signal.SIGKILL)
    await until(lambda: len(box.launches) == 3)
    assert "about another tenant" in engine.fault
    with pytest.raises(Unavailable) as caught:
        await answer(engine, PREFIX)
    assert "another tenant" not in str(caught.value)

    (box.folder / "failure").unlink()
    await until(lambda: engine.health(PREFIX).warm_share == 1)
    assert engine.health(PREFIX).cold_starts == {"new": 1, "restart": 1}
    assert engine.identity == identity
    assert box.survivors() == set(box.launches[-1]["pids"])


async def test_weights_replaced_before_a_restart_change_the_identity(box):
    engine = await box.start()
    identity = engine.identity
    (box.model / "model.safetensors").write_text("other weights")
    os.kill(box.launches[0]["pids"][0], signal.SIGKILL)
    await until(lambda: engine.identity != identity)


async def test_a_vllm_that_cannot_offload_starts_without(box):
    (box.folder / "no-offload").touch()
    await box.start(offload_folder=box.folder / "kv")
    assert ["--kv-transfer-config" in each["arguments"] for each in box.launches] == [True, False]


async def test_a_vllm_that_keeps_dying_stops_offloading(box):
    engine = await box.start(offload_folder=box.folder / "kv")
    for count in (2, 3):
        os.kill(box.launches[-1]["pids"][0], signal.SIGKILL)
        await until(lambda count=count: len(box.launches) == count and not engine.fault)
    offloading = ["--kv-transfer-config" in each["arguments"] for each in box.launches]
    assert offloading == [True, True, False]
    assert not any((box.folder / "kv").iterdir())


async def test_the_operators_own_kv_store_is_left_alone(box):
    await box.start(offload_folder=box.folder / "kv", extra_args=("--kv-transfer-config", "{}"))
    assert box.flag("--kv-transfer-config") == "{}"


async def test_kv_is_erased_and_not_written_where_vllm_would_store_conversations(box):
    await (await box.start(offload_folder=box.folder / "kv")).close()
    assert any((box.folder / "kv").iterdir())
    await box.start(offload_folder=box.folder / "kv", extra_args=("--prefix_match_unit=64",))
    assert "--kv-transfer-config" not in box.launches[-1]["arguments"]
    assert not any((box.folder / "kv").iterdir())


async def test_kv_that_a_card_left_is_erased_by_a_start_without_one(box):
    engine = await box.start(offload_folder=box.folder / "kv")
    await engine.warm(PREFIX)
    await engine.close()
    assert any(box.folder.rglob("*.bin"))
    (box.folder / "nvidia-smi").write_text("#!/bin/sh\nexit 1\n")
    await box.start(offload_folder=box.folder / "kv")
    assert not any(box.folder.rglob("*.bin"))


async def test_a_server_frees_its_own_staging_and_no_others(box):
    await box.start(offload_folder=box.folder / "neighbour")
    neighbour = box.transfer
    engine = await box.start(offload_folder=box.folder / "kv", extra_args=("-dp", "2"))
    first = box.transfer
    assert len(staged(first)) == 4

    os.killpg(os.getpgid(box.launches[-1]["pids"][0]), signal.SIGKILL)  # the guardian too
    await until(lambda: len(box.launches) == 3 and not engine.fault)
    assert (len(staged(first)), len(staged(box.transfer))) == (0, 4)
    await engine.close()
    assert (len(staged(box.transfer)), len(staged(neighbour))) == (0, 2)


async def test_a_start_frees_the_staging_that_an_earlier_server_left(box):
    await (await box.start(offload_folder=box.folder / "kv")).close()
    left = Path(f"/dev/shm/vllm_offload_{box.transfer['engine_id']}.mmap")
    left.touch()
    await box.start(offload_folder=box.folder / "kv")
    assert not left.exists()


async def test_staging_that_others_can_read_is_not_used(box, caplog):
    (box.folder / "open-staging").touch()
    await box.start(offload_folder=box.folder / "kv")
    assert ["--kv-transfer-config" in each["arguments"] for each in box.launches] == [True, False]
    assert "Another user can read /dev/shm/" in caplog.text


async def test_ranks_divide_half_of_the_shared_memory(box, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=16 * 2**30))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))
    await box.start(offload_folder=box.folder / "kv", extra_args=("-tp", "2", "-dp", "4"))
    assert box.transfer["kv_connector_extra_config"]["cpu_bytes_to_use"] == 2 * 2**30


async def test_it_takes_as_many_stop_strings_as_our_api(box):
    request = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
    stop = ChatRequest(**request, stop=list("abcdefghijklmnop")).stop
    with pytest.raises(ValidationError):
        ChatRequest(**request, stop=[*stop, "q"])
    assert (await answer(await box.start(), PREFIX, stop=tuple(stop)))[0] == "café 🙂"


async def test_only_resident_prefixes_stay_on_disk(box):
    engine = await box.start(offload_folder=box.folder / "kv")
    tiers = box.transfer["kv_connector_extra_config"]
    folder = Path(tiers["secondary_tiers"][0]["root_dir"])
    assert folder.stat().st_mode & 0o777 == 0o700

    def stored():
        return {file.stem for file in folder.rglob("*") if file.suffix in (".bin", ".tmp")}

    await engine.warm(Prefix("other", PREFIX.token_ids))
    others = stored()
    await engine.warm(PREFIX)
    await answer(engine, PREFIX, [1] * 100)
    assert len(stored()) == 2 * len(others) > 0
    engine.release(PREFIX)
    await until(lambda: stored() == others)
    (folder / "half-written.bin_0.tmp").touch()
    await engine.close()
    assert stored() == others

    await (await box.start(offload_folder=box.folder / "kv")).close()
    assert stored() == others
    (box.model / "model.safetensors").write_text("other weights")
    await box.start(offload_folder=box.folder / "kv")
    assert not folder.exists()


async def test_erasing_at_the_start_spares_owners_that_are_still_loading(box):
    def stored():
        return set(box.folder.rglob("*.bin"))

    engine = await box.start(offload_folder=box.folder / "kv")
    await engine.warm(Prefix("slow", PREFIX.token_ids))
    slow = stored()
    await engine.warm(Prefix("removed", PREFIX.token_ids))
    await engine.close()

    engine = await box.start(offload_folder=box.folder / "kv")
    with read_only_disk(), pytest.raises(CagError, match="could not be erased"):
        await engine.erase("removed")
    await engine.erase("removed")
    assert stored() == slow

    await engine.warm(PREFIX)
    await engine.erase(PREFIX.owner)
    assert len(stored()) == 2 * len(slow) > 0
    async with aclosing(engine.generate(PREFIX, [1], Sampling(5))) as running:
        await anext(running)
        engine.release(PREFIX)
        await engine.erase(PREFIX.owner)
        assert stored() == slow
    await engine.close()
    assert stored() == slow
