"""How a pass is cut into programs. It depends on sizes alone, as a graph fixes it at capture."""

from functools import lru_cache
from typing import NamedTuple

import torch

from cagserver.kernels.plan import Runs

_START_COST = 2
"""What it takes a program to begin and end, in tiles of keys."""
_SHORT_ROWS = 128
_MOST_WAVES = 8
"""Each piece leaves a result in memory, so a pass that fills the card this often stays whole."""
_LONG_PIECE = 4096


class Gpu(NamedTuple):
    processors: int
    capability: tuple[int, int]

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        card = torch.cuda.get_device_properties(device)
        return cls(card.multi_processor_count, (card.major, card.minor))

    @property
    def is_large(self) -> bool:
        """Hopper and data-centre Blackwell: 227 KB of shared memory, where others have 99."""
        return self.capability[0] in (9, 10)


class Tile(NamedTuple):
    rows: int
    """Stacked: a token has one for each query head of a KV head."""
    keys: int
    warps: int
    stages: int
    per_processor: int
    """How many such programs run side by side."""


# For heads of size 128: the fastest of those tried on Hopper. The last is for more rows than any.
_LARGE_TILES = (
    Tile(16, 128, 4, 3, 1),
    Tile(64, 64, 4, 5, 1),
    Tile(128, 128, 8, 3, 1),
    Tile(256, 64, 8, 3, 1),
    Tile(128, 64, 4, 2, 2),
)
_SMALL_TILES = (Tile(16, 64, 4, 3, 1), Tile(64, 64, 4, 3, 1), Tile(128, 64, 8, 2, 1))
_ANSWER_TILE, _PROMPT_TILE = Tile(16, 64, 4, 2, 4), Tile(64, 64, 4, 3, 2)


class Grid(NamedTuple):
    tile: Tile
    tokens: int
    """In one tile."""
    tiles: int
    pieces: int
    """Into how many each run's keys are cut."""


def grid_for(gpu: Gpu, runs: Runs, shape: tuple[int, int, int], *, shared: bool) -> Grid:
    """`shape` is the KV heads, the query heads of each, and their size."""
    sizes = runs.entries.shape[0], runs.most_rows, -(-runs.most_keys // 512) * 512
    return _grid(gpu, *sizes, *shape, shared)


@lru_cache(64)
def _grid(
    gpu: Gpu, rows: int, most_rows: int, keys: int, heads: int, group: int, size: int, shared: bool
) -> Grid:
    if shared:
        tiles = _LARGE_TILES if gpu.is_large else _SMALL_TILES
        tile = next((tile for tile in tiles if rows * group <= tile.rows), tiles[-1])
    else:
        tile = _ANSWER_TILE if most_rows <= _SHORT_ROWS else _PROMPT_TILE
    if size > 128:
        tile = tile._replace(rows=max(16, tile.rows // 2), keys=tile.keys // 2)
    tile = tile._replace(rows=max(tile.rows, 1 << (group - 1).bit_length()))
    tokens = max(1, min(tile.rows // group, most_rows))
    count = -(-rows // tokens)
    programs, wave = count * heads, gpu.processors * tile.per_processor
    steps, affordable = -(-keys // tile.keys), max(1, _MOST_WAVES * wave // programs)

    def cost(pieces: int) -> int:
        return -(-programs * pieces // wave) * (-(-steps // pieces) + _START_COST)

    pieces = min(range(1, max(min(4, affordable), wave // programs) + 1), key=cost)
    if not shared:
        # One long request among short ones must not be left to a few programs.
        pieces = max(pieces, min(keys // _LONG_PIECE, affordable, 8))
    return Grid(tile, tokens, count, pieces)
