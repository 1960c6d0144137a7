"""Products with 8-bit weights, in integers.

Both sides are cut into blocks along their depth, each with a scale of its own, so a large value
coarsens only its neighbours. The left side is rounded to 8 bits where the processor multiplies
bytes (VNNI), and else to 16. Those instructions want one side unsigned, so weights are stored with
an offset, and a block's sum starts from minus what the offset will add.

A block on the left is words: its scale, the start of its sum, its values. On the right it is
[1 + size / 4, panel columns] words: the scales, then bytes with neighbours in depth side by side.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cagserver.kernels.cpu.language import BYTE, FLOAT, HALF_WORD, WORD, Pointer, Value, Variable
from cagserver.kernels.cpu.processor import Processor
from cagserver.kernels.cpu.products import Band, Matrix, fetching, heights, sum_products
from cagserver.kernels.cpu.sizes import Sizes

LEAST_BLOCK = 16
MOST_BLOCK = 128
"""Twice as many products of 16 and 8 bits could overflow a sum."""
_OFFSET = 128
_HEADER_WORDS = 2
_TINY = 1e-30
"""Stands for the largest value of a block of zeros."""


@dataclass(frozen=True)
class Blocks:
    processor: Processor
    size: int

    @property
    def per_word(self) -> int:
        """Of the left side's values."""
        return 4 if self.processor.has_vnni else 2

    @property
    def left_words(self) -> int:
        return _HEADER_WORDS + self.size // self.per_word

    @property
    def right_words(self) -> int:
        """For each column."""
        return 1 + self.size // 4

    def row_words(self, depth: int) -> int:
        return depth // self.size * self.left_words

    def column_words(self, depth: int) -> int:
        return depth // self.size * self.right_words


def pack_weights(blocks: Blocks, weights: Tensor) -> Tensor:
    """[panels, panel columns, depth] -> words, [panels, column words, panel columns]."""
    panels, columns, _ = weights.shape
    values = weights.to(torch.float32, copy=True).view(panels, columns, -1, blocks.size)
    scales = values.abs().amax(-1, keepdim=True).clamp_(min=_TINY) / 127
    unsigned = values.div_(scales).round_().add_(_OFFSET).to(torch.uint8)
    neighbours = unsigned.view(torch.int32 if blocks.per_word == 4 else torch.int16)
    words = neighbours.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.int32)
    packed = torch.cat([scales[..., 0].mT.contiguous().view(torch.int32), words], 2)
    return packed.view(panels, -1, columns)


def unpack_weights(blocks: Blocks, packed: Tensor, panels: Tensor, columns: Tensor) -> Tensor:
    """One column of each of these panels, as float32 [columns, depth]."""
    width = packed.shape[-1]
    in_blocks = packed.unflatten(1, (-1, blocks.right_words))
    scales = in_blocks[panels, :, 0, columns].view(torch.float32)
    unsigned = in_blocks[:, :, 1:].flatten(2).view(torch.uint8)
    values = unsigned.unflatten(2, (-1, width, blocks.per_word))[panels, :, :, columns]
    weights: Tensor = (values.flatten(2).float() - _OFFSET) * scales[..., None]
    return weights.flatten(1)


def quantise(blocks: Blocks, source: Pointer, target: Pointer, depth: int) -> None:
    """One row of a left side."""
    code, lanes = source.code, LEAST_BLOCK
    element, top = (BYTE, 127) if blocks.per_word == 4 else (HALF_WORD, 32767)
    for block in code.range(0, depth // blocks.size):
        values, words = source + block * blocks.size, target + block * blocks.left_words
        largest = Variable(code.constant(_TINY, lanes=lanes))
        for at in code.range(0, blocks.size, lanes):
            some = values.load(at, lanes)
            largest.value = largest.value.at_least(some.at_least(0 - some))
        scale, total = largest.value.max() / top, Variable(code.constant(0.0, lanes=lanes))
        inverse = 1 / scale
        for at in code.range(0, blocks.size, lanes):
            rounded = (values.load(at, lanes) * inverse).rounded()
            total.value += rounded
            (words + _HEADER_WORDS).to(element)[at] = rounded.to(WORD).to(element)
        # Integers have no NaN, so the scale carries it.
        words.to(FLOAT)[0] = scale + total.value.sum() * 0
        words[1] = (total.value.sum() * -_OFFSET).to(WORD)


def multiply_blocks(
    blocks: Blocks,
    sizes: Sizes,
    band: Band,
    left: Matrix,
    panel: Pointer,
    out: Matrix,
    *,
    depth: int,
    ahead: Pointer,
) -> None:
    """As `multiply`, by one panel. `depth` is in values."""
    code, lanes = panel.code, sizes.lanes
    pitch, steps = blocks.right_words * sizes.panel, blocks.size // blocks.per_word
    fetch = fetching(band, ahead, depth // blocks.size * steps, -(-4 * pitch // steps))
    for height in heights(sizes, band):
        for row in range(height):
            out.row(row)[0] = code.constant(0.0, lanes=sizes.panel)
        for block in code.range(0, depth // blocks.size):
            rows = [left.row(row) + block * blocks.left_words for row in range(height)]
            scales = (panel + block * pitch).to(FLOAT)
            sums = sum_products(
                [row[1].repeat(lanes) for row in rows],
                [row + _HEADER_WORDS for row in rows],
                (scales + sizes.panel).to(WORD if blocks.per_word == 4 else HALF_WORD),
                steps,
                partial(_add_products, blocks.processor),
                fetch.after(block * steps),
            )
            for row, pair in enumerate(sums):
                for at, total in zip((0, lanes), pair, strict=True):
                    scaled = total.to(FLOAT) * scales.load(at, lanes) * rows[row].to(FLOAT)[0]
                    out.row(row)[at] = out.row(row).load(at, lanes) + scaled


def _add_products(processor: Processor, total: Value, weights: Value, word: Value) -> Value:
    if processor.has_vnni:
        return add_byte_products(total, weights, word)
    name = "llvm.x86.avx2.pmadd.wd" if total.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
    pairs = weights.bits_as(BYTE).to(HALF_WORD), word.bits_as(HALF_WORD)
    return total + total.code.call(name, total.raw.type, *pairs)


def add_byte_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Each word of `total` gains the products of the four bytes in the same word of the others."""
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    return total.code.call(name, total.raw.type, total, unsigned, signed)
