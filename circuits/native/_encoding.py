"""Writes a plan, or Pauli words, as the list of integers that the kernel reads."""

import itertools
from collections.abc import Sequence

import numpy as np

from .._base.pauli_words import Word
from .._gates.parts import Form, Kind
from .._plan.blocks import BlockList
from .._plan.passes import Pass
from ._tiling import TiledStage

_ROTATIONS = len(Kind)


def encode(blocks: BlockList, stages: Sequence[TiledStage], trained: bytes = b"") -> np.ndarray:
    """For `parse_plan` in plan.cc. `trained` has a 1 for each input being differentiated."""
    encoded = []
    for stage in stages:
        passes = [
            [
                _ROTATIONS if one.side_by_side else one.kind,
                one.form,
                any(block.is_trained(trained) for block in one.blocks),
                *_describe(one),
            ]
            for one in stage.passes
        ]
        encoded.append([stage.inner, stage.lanes, stage.outer, *_counted(passes)])
    return as_operand([blocks.qubits, blocks.entry_count, *_counted(encoded)])


def encode_words(words: Sequence[Word]) -> np.ndarray:
    return as_operand(np.fromiter(itertools.chain.from_iterable(words), np.int64, 2 * len(words)))


def as_operand(integers: Sequence[int] | np.ndarray) -> np.ndarray:
    """For `integers_of` in buffers.h. Zeros may be added at the end."""
    return np.append(len(integers), np.array(integers, np.int64)).view(np.int32)


def _counted(items: Sequence[Sequence[int]]) -> list[int]:
    return [len(items), *(number for item in items for number in item)]


def _describe(one: Pass) -> list[int]:
    """The bits that are fixed, their values, the targets, and then what the kind needs."""
    first = one.blocks[0]
    if one.side_by_side:
        turns = sorted(one.blocks, key=lambda block: block.form != Form.IMAGINARY)
        about_x = sum(block.form == Form.IMAGINARY for block in turns)
        wires = _counted([block.bits for block in reversed(turns)])
        return [0, 0, one.support, *wires, about_x, *(block.first_entry for block in turns)]
    if one.kind == Kind.DIAGONAL:
        return _describe_diagonal(one)
    if one.kind == Kind.DENSE:
        wires = [len(first.bits), *first.bits]
        return [first.controls, first.control_values, first.targets, *wires, first.first_entry]
    head = [first.support, first.control_values | first.level, first.targets]
    if one.kind == Kind.FLIP:
        return head
    return head + _counted([(b.kind == Kind.DIAGONAL, b.first_entry) for b in one.blocks])


def _describe_diagonal(one: Pass) -> list[int]:
    # Controls that every block shares narrow the pass; the others go into its table.
    shared, values = one.support, one.blocks[0].control_values
    for block in one.blocks:
        shared &= block.controls & ~(block.control_values ^ values)
    factors = [
        (b.controls & ~shared, b.control_values & ~shared, len(b.bits), *b.bits, b.first_entry)
        for b in one.blocks
    ]
    return [shared, values & shared, one.support & ~shared, *_counted(factors)]
