"""Reading the card, with a scripted program in the place of `nvidia-smi`."""

import sys

import psutil
import pytest

from cagserver.engines.vllm.card import Card, first_card
from cagserver.engines.vllm.launch import GIB

RTX = {
    "name": "NVIDIA GeForce RTX 4090",
    "driver_version": "580.95.05",
    "compute_cap": "8.9",
    "memory.total": "24576",
    "memory.free": "20480",
}


@pytest.fixture
def read(tmp_path):
    def read(*cards, **environment):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"""#!{sys.executable}
import sys
flags = dict(argument.split("=") for argument in sys.argv[1:])
card = {cards!r}[int(flags["--id"])]
print(", ".join(card[field] for field in flags["--query-gpu"].split(",")))
""")
        program.chmod(0o755)
        return first_card({"PATH": str(tmp_path), **environment})

    return read


def test_the_first_visible_card_is_described(read):
    card = read({**RTX, "name": "hidden"}, RTX, CUDA_VISIBLE_DEVICES="1,0")
    assert card == Card(24 * GIB, 20 * GIB, "NVIDIA GeForce RTX 4090", "580.95.05", (8, 9))


def test_a_card_without_memory_of_its_own_has_the_machines(read):
    card = read({**RTX, "compute_cap": "12.1", "memory.total": "[N/A]", "memory.free": "[N/A]"})
    assert (card.unified_memory, card.compute_capability) == (True, (12, 1))
    assert 0 < card.free_bytes < card.total_bytes == psutil.virtual_memory().total


def test_a_driver_that_knows_no_compute_capability_still_shows_its_card(read):
    card = read({field: value for field, value in RTX.items() if field != "compute_cap"})
    assert (card.total_bytes, card.compute_capability) == (24 * GIB, None)


def test_there_may_be_no_card(read, tmp_path):
    assert first_card({"PATH": str(tmp_path)}) is None
    assert read() is None
    assert read(RTX, CUDA_VISIBLE_DEVICES="") is None
