"""Merges neighbouring blocks into passes, so that a kernel loops over the amplitudes less often."""

import dataclasses
from collections.abc import Container, Iterable

from .._base.bits import bits_of
from .._gates.parts import Form, Kind
from .blocks import Block


@dataclasses.dataclass(slots=True)
class Pass:
    """Blocks whose product a kernel applies at once."""

    kind: Kind
    blocks: list[Block]
    support: int
    side_by_side: bool = False
    """Whether the blocks are rotations of different wires."""

    @property
    def moves(self) -> int:
        if self.side_by_side:
            return self.support
        return 0 if self.kind == Kind.DIAGONAL else self.blocks[0].targets

    @property
    def form(self) -> Form:
        forms = {block.form for block in self.blocks}
        if len(forms) == 1:
            return forms.pop()
        return Form.GENERAL if Form.GENERAL in forms else Form.SPECIAL

    @property
    def is_rotation(self) -> bool:
        """About X or Y, of one wire, with no controls."""
        return (
            self.kind == Kind.PAIR
            and self.support.bit_count() == len(self.blocks) == 1
            and self.blocks[0].form in (Form.REAL, Form.IMAGINARY)
        )

    @property
    def cost(self) -> float:
        """Roughly, its time forward and backward, where one plain rotation takes 1."""
        if self.side_by_side:
            return 0.8 + 0.2 * len(self.blocks)
        if self.kind == Kind.FLIP and self.support.bit_count() <= 2:
            return 0.0
        if self.kind == Kind.DIAGONAL:
            return 1.2
        first = self.blocks[0]
        if self.kind == Kind.DENSE:
            return 2 ** len(first.bits) / 2 ** first.controls.bit_count()
        each = {Form.GENERAL: 1.8, Form.SPECIAL: 1.5}.get(self.form, 1.0)
        return each / 2 ** (first.support.bit_count() - 1)


def fuse_chains(blocks: Iterable[Block], apart: Container[int] = ()) -> list[Pass]:
    """Join neighbouring blocks on one wire, with the same controls, into one 2x2 matrix.

    A block whose first entry is among `apart` joins nothing.
    """
    passes: list[Pass] = []
    open_chains: dict[int, Pass] = {}  # by each bit that they were the last to touch
    for block in blocks:
        bits = bits_of(block.support) if block.controls else block.bits
        fusable = (
            len(block.bits) == 1 and block.kind != Kind.FLIP and block.first_entry not in apart
        )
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
