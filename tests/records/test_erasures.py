from cagserver.records.erasures import Erasure, PendingErasures


def erasures(*ids):
    return [Erasure(each, "acme", "answers", f"detail of {each}") for each in ids]


async def test_they_outlast_a_restart_oldest_first(open_records, url):
    records = open_records(url)
    await PendingErasures(records, "one").add(erasures("z", "a"))
    await PendingErasures(records, "one").add(erasures("m", "z", "m"))
    await records.close()
    assert await PendingErasures(open_records(url), "one").all() == erasures("z", "a", "m")


async def test_each_server_has_its_own(open_records, url):
    one, two = (PendingErasures(open_records(url), name) for name in ("one", "two"))
    await one.add(erasures("a", "b"))
    await two.add(erasures("a", "c"))
    await one.remove(["a", "c", "unknown"])
    assert (await one.all(), await two.all()) == (erasures("b"), erasures("a", "c"))


async def test_none_or_very_many(open_records, url):
    pending, ids = PendingErasures(open_records(url), "one"), [str(n) for n in range(1200)]
    await pending.add([])
    await pending.add(erasures(*ids))
    await pending.remove([])
    await pending.remove(ids[1:])
    assert await pending.all() == erasures("0")


async def test_a_detail_may_be_any_file_name(open_records, url):
    pending = PendingErasures(open_records(url), "one")
    odd = Erasure("a", "acme", "conversions", "caf\udce9\0'; -- 100% 日本")
    await pending.add([odd])
    assert await pending.all() == [odd]


async def test_a_removed_one_leaves_no_text_in_the_state_folder(open_records, tmp_path):
    def stored():
        return b"".join(path.read_bytes() for path in (tmp_path / "state").iterdir())

    pending = PendingErasures(open_records(), "one")
    await pending.add(erasures("layoffs", "other"))
    assert b"layoffs" in stored()
    await pending.remove(["layoffs"])
    assert b"layoffs" not in stored()
