import stat

import pytest

from cagserver.engines.protocol import Prefix, Warmth
from cagserver.errors import CagError
from engines.conversations import read_only_disk
from engines.embedded.toy_models import TOKEN_BYTES, Steps, ask, assert_greedy, random_tokens

TOKENS = tuple(random_tokens(300, 0))
PREFIX = Prefix("a", TOKENS)
EDITED = Prefix("a", (*TOKENS[:200], (TOKENS[200] + 1) % 96, 1, 2))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def run(start, model, folder):
    """One life of the engine, which warms a prefix and must then answer rightly."""

    async def run(prefix, *, fresh=False, release=False, weights_id="w", **options):
        engine = start(snapshot_folder=folder, weights_id=weights_id, **options)
        steps = Steps(engine)
        warmth = await engine.warm(prefix, fresh=fresh)
        assert steps.rows == len(prefix.token_ids) - warmth.reused_tokens
        assert_greedy(model, prefix, [1, 2], (await ask(engine, prefix, [1, 2])).tokens)
        if release:
            engine.release(prefix)
            await engine.erase(prefix.owner)
        await engine.close()
        return warmth

    return run


async def test_a_restart_needs_no_prefill(run, folder):
    assert await run(PREFIX) == Warmth(0)
    assert await run(PREFIX) == Warmth(300)
    (file,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]


async def test_an_edit_made_while_stopped_reuses_and_then_erases_the_old_snapshot(run, folder):
    await run(PREFIX)
    (old,) = folder.iterdir()
    assert await run(EDITED) == Warmth(200)
    (new,) = folder.iterdir()
    assert new != old


async def test_other_weights_owners_and_a_fresh_warm_reuse_nothing(run, folder):
    await run(PREFIX)
    assert await run(PREFIX, fresh=True) == Warmth(0)
    assert await run(PREFIX, weights_id="other") == Warmth(0)
    assert await run(Prefix("b", TOKENS), weights_id="other") == Warmth(0)
    assert len(list(folder.iterdir())) == 2


async def test_erasing_spares_resident_prefixes_and_other_owners(run, start, folder):
    await run(Prefix("b", TOKENS))
    others = set(folder.iterdir())
    engine = start(snapshot_folder=folder, weights_id="w")
    await engine.warm(PREFIX)
    await engine.erase("a")
    assert len(list(folder.iterdir())) == 2
    engine.release(PREFIX)
    await engine.erase("a")
    assert set(folder.iterdir()) == others


async def test_an_erasure_that_fails_says_so_and_can_be_repeated(run, start, folder):
    await run(PREFIX)
    engine = start(snapshot_folder=folder, weights_id="w")
    with read_only_disk(), pytest.raises(CagError, match="could not be erased"):
        await engine.erase("a")
    await engine.erase("a")
    assert not list(folder.iterdir())


async def test_a_prefix_that_had_to_make_room_still_spares_its_successor_a_prefill(
    run, start, folder
):
    await run(PREFIX)
    engine = start(snapshot_folder=folder, weights_id="w", capacity=640)
    await engine.warm(PREFIX)
    engine.release(PREFIX)
    assert await engine.warm(EDITED) == Warmth(200)


async def test_an_owner_that_has_no_prefix_after_a_restart_loses_its_snapshot(run, folder):
    await run(PREFIX)
    await run(Prefix("a"), release=True)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data.replace(b'"identity":"', b'"identitY":"'),
        lambda data: data.replace(b'"F32"', b'"I32"'),
    ],
)
async def test_a_damaged_snapshot_is_recomputed_and_replaced(run, folder, damage):
    await run(PREFIX)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert await run(PREFIX) == Warmth(0)
    assert await run(PREFIX) == Warmth(300)


async def test_the_disk_limit_drops_the_least_recently_used(run, folder):
    limit = 900 * TOKEN_BYTES
    for owner in "abac":
        await run(Prefix(owner, TOKENS), snapshot_bytes=limit)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
    assert await run(PREFIX) == Warmth(300)
    assert await run(Prefix("b", TOKENS)) == Warmth(0)


async def test_an_old_snapshot_is_erased_even_if_the_new_one_is_too_large(run, folder):
    await run(PREFIX)
    await run(EDITED, snapshot_bytes=1000)
    assert not list(folder.iterdir())


async def test_a_half_written_snapshot_is_erased_at_the_next_start(run, folder):
    (folder / "unfinished-x").mkdir(parents=True)
    (folder / "unfinished-x" / "part").write_bytes(b"secret")
    await run(PREFIX, release=True)
    assert not list(folder.iterdir())


async def test_a_folder_that_cannot_be_written_costs_only_the_prefill(run, folder, caplog):
    folder.write_text("a file is in the way")
    assert await run(PREFIX) == Warmth(0)
    assert "Cannot write a KV snapshot" in caplog.text
