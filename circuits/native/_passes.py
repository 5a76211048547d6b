"""Fuses blocks into passes: each is one trip of the kernel through a tile."""

import dataclasses
from collections.abc import Iterable

from .._blocks import Block, bits_of
from .._parts import Form, Kind


@dataclasses.dataclass(slots=True)
class Pass:
    """Blocks whose product the kernel applies at once."""

    kind: Kind
    blocks: list[Block]
    support: int

    @property
    def moves(self) -> int:
        return 0 if self.kind == Kind.DIAGONAL else self.blocks[0].targets

    @property
    def form(self) -> Form:
        forms = {block.form for block in self.blocks}
        if len(forms) == 1:
            return forms.pop()
        # A real matrix that is not a rotation has determinant -1. Only constants can be such.
        rotations = all(block.inputs or block.form != Form.REAL for block in self.blocks)
        return Form.SPECIAL if rotations and Form.GENERAL not in forms else Form.GENERAL


def fuse_chains(blocks: Iterable[Block]) -> list[Pass]:
    """Join neighbouring blocks on one wire, with the same controls, into one 2x2 matrix."""
    passes: list[Pass] = []
    open_chains: dict[int, Pass] = {}  # by each bit that they were the last to touch
    for block in blocks:
        bits = bits_of(block.support) if block.controls else block.bits
        fusable = len(block.bits) == 1 and block.kind != Kind.FLIP
        chain = open_chains.get(block.bits[0]) if fusable else None
        if (
            chain
            and _continues(chain.blocks[0], block)
            and all(open_chains.get(b) is chain for b in bits)
        ):
            chain.blocks.append(block)
            chain.kind = min(chain.kind, block.kind)  # a pair if either is
            continue
        passes.append(Pass(block.kind, [block], block.support))
        for bit in bits:
            if fusable:
                open_chains[bit] = passes[-1]
            else:
                open_chains.pop(bit, None)
    return passes


def _continues(first: Block, block: Block) -> bool:
    return (first.targets, first.controls, first.control_values) == (
        block.targets,
        block.controls,
        block.control_values,
    )


def merge_diagonals(passes: Iterable[Pass], most_bits: int) -> list[Pass]:
    """Hold diagonals back for as long as they commute, and gather them in small tables."""
    merged: list[Pass] = []
    held: list[Pass] = []
    for one in passes:
        if one.kind != Kind.DIAGONAL:
            if held:
                merged += [table for table in held if table.support & one.moves]
                held = [table for table in held if not table.support & one.moves]
            merged.append(one)
            continue
        roomy = [table for table in held if (table.support | one.support).bit_count() <= most_bits]
        if roomy:
            table = min(roomy, key=lambda table: (one.support & ~table.support).bit_count())
            table.blocks += one.blocks
            table.support |= one.support
        else:
            held.append(Pass(Kind.DIAGONAL, list(one.blocks), one.support))
            if len(held) > _MOST_HELD:
                merged.append(held.pop(0))
    return merged + held


_MOST_HELD = 64  # keeps the merging linear
