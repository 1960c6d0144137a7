"""How a pass is cut into programs. It depends on sizes alone, as a graph fixes it at capture."""

from functools import lru_cache
from typing import NamedTuple

import torch

from cagserver.kernels.plan import PagedKv, Runs

_START_COST = 2
"""What it takes a program to begin and end, in tiles of keys."""
_SHORT_ROWS = 128
_MOST_WAVES = 8
"""Each piece leaves a result in memory, so a pass that fills the card this often stays whole."""
_LONG_PIECE = 4096
_LEAST_COPIED_KEYS = 64


class Gpu(NamedTuple):
    processors: int
    capability: tuple[int, int]

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        card = torch.cuda.get_device_properties(device)
        return cls(card.multi_processor_count, (card.major, card.minor))

    @property
    def is_large(self) -> bool:
        """Hopper and data-centre Blackwell: 227 KB of shared memory, and a copy engine."""
        return self.capability[0] in _LARGE_TILES


class Tile(NamedTuple):
    rows: int
    """Stacked: a token has one for each query head of a KV head."""
    keys: int
    warps: int
    stages: int
    per_processor: int
    """How many such programs run side by side."""


# These are for heads of size 128. The last of each set is also for more rows than it has.
# Hopper's were the fastest of those timed. The others fit their cards and keep to the registers.
_HOPPER_TILES = (
    Tile(16, 128, 4, 3, 1),
    Tile(64, 64, 4, 5, 1),
    Tile(128, 128, 8, 3, 1),
    Tile(256, 64, 8, 3, 1),
    Tile(128, 64, 4, 2, 2),
)
_LARGE_TILES = {9: _HOPPER_TILES, 10: _HOPPER_TILES[:3]}
_GATHERING_TILE = Tile(128, 64, 8, 4, 1)
"""Without its copy engine, a large card needs registers for the address of each key."""
_SMALL_TILES = (Tile(16, 64, 4, 3, 1), Tile(64, 64, 4, 3, 1), Tile(128, 32, 8, 4, 1))
_ANSWER_TILE, _PROMPT_TILE = Tile(16, 64, 4, 2, 4), Tile(64, 64, 4, 3, 2)


class _Shape(NamedTuple):
    heads: int
    group: int
    size: int
    page: int


class Grid(NamedTuple):
    tile: Tile
    tokens: int
    """In one tile."""
    tiles: int
    pieces: int
    """Into how many each run's keys are cut."""
    copied: bool
    """Whether the card's copy engine fetches the keys. A tile of them must lie within one page."""


def grid_for(gpu: Gpu, runs: Runs, kv: PagedKv, group: int, *, shared: bool) -> Grid:
    """`group` is the query heads of each KV head."""
    _, heads, _, size = kv.keys.shape
    sizes = runs.entries.shape[0], runs.most_rows, -(-runs.most_keys // 512) * 512
    return _grid(gpu, *sizes, _Shape(heads, group, size, kv.page_size), shared)


def _shared_tile(gpu: Gpu, stacked_rows: int, copied: bool) -> Tile:
    tiles = _LARGE_TILES.get(gpu.capability[0], _SMALL_TILES)
    tile = next((tile for tile in tiles if stacked_rows <= tile.rows), tiles[-1])
    if gpu.is_large and not copied and tile.rows == _GATHERING_TILE.rows:
        return _GATHERING_TILE
    return tile


def _fitted(tile: Tile, shape: _Shape, copied: bool) -> Tile:
    if shape.size > 128:
        tile = tile._replace(rows=max(16, tile.rows // 2), keys=tile.keys // 2)
    if copied and shape.page % tile.keys:
        tile = tile._replace(keys=_LEAST_COPIED_KEYS)
    return tile._replace(rows=max(tile.rows, 1 << (shape.group - 1).bit_length()))


@lru_cache(64)
def _grid(gpu: Gpu, rows: int, most_rows: int, keys: int, shape: _Shape, shared: bool) -> Grid:
    heads, group, _, page = shape
    copied = shared and gpu.is_large and page % _LEAST_COPIED_KEYS == 0
    own = _ANSWER_TILE if most_rows <= _SHORT_ROWS else _PROMPT_TILE
    tile = _fitted(_shared_tile(gpu, rows * group, copied) if shared else own, shape, copied)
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
    return Grid(tile, tokens, count, pieces, copied)
