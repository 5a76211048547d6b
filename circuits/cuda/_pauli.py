"""Plans a sum of Pauli words as a few passes over the state, and writes them for src/pauli.h.

A tile need not be a set of wires. It is any set of indices closed under xor with the words' flips,
so a word takes one of its bits, however many wires it flips.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.bits import mask_of
from .._base.pauli_words import Word
from ._geometry import Cells, Geometry
from ._records import Encoded, Records, Sums

# A pass looks past at most this many flips that it cannot take, so planning is linear.
_LOOK_AHEAD = 512


class WordPass(NamedTuple):
    basis: list[int]
    """Ascending. The highest bit of each vector is set in no other."""
    members: list[int]


def _remainder(basis: Sequence[int], vector: int) -> int:
    for known in basis:
        vector = min(vector, vector ^ known)
    return vector


def _extended(basis: list[int], vector: int) -> list[int]:
    if not (vector := _remainder(basis, vector)):
        return basis
    return sorted([vector, *(min(known, known ^ vector) for known in basis)])


@functools.lru_cache(maxsize=64)
def plan_words(words: tuple[Word, ...], qubits: int, geometry: Geometry) -> list[WordPass]:
    """There is at least one pass."""
    by_flip = defaultdict(list)
    for number, word in enumerate(words):
        by_flip[word.x].append(number)
    size, waiting = min(qubits, geometry.tile_bits), sorted(by_flip, reverse=True)
    passes: list[WordPass] = []
    while waiting or not passes:
        basis = [1 << bit for bit in range(min(qubits, geometry.run_bits))]
        members: list[int] = []
        passed_over: list[int] = []
        while waiting and len(passed_over) < _LOOK_AHEAD:
            flip = waiting.pop()
            if len(basis) < size or not _remainder(basis, flip):
                basis = _extended(basis, flip)
                members += by_flip[flip]
            else:
                passed_over.append(flip)
        waiting += reversed(passed_over)
        for bit in range(qubits):
            if len(basis) < size:
                basis = _extended(basis, 1 << bit)
        passes.append(WordPass(basis, members))
    return passes


def encode_sum(
    words: Sequence[Word], qubits: int, geometry: Geometry, room: int | None = None
) -> Encoded:
    """The last pass also sums the energy. With `room`, the plan's sizes are padded."""
    records = Records(qubits, geometry, room)
    *others, last = plan_words(tuple(words), qubits, geometry)
    for one in others:
        _add_pass(records, words, one, Sums())
    _add_pass(records, words, last, Sums(1, 1))
    return records.finish(1)


def encode_overlaps(
    words: Sequence[Word], qubits: int, geometry: Geometry, room: int | None = None
) -> tuple[Encoded, np.ndarray]:
    """The plan, and each word's column in its result. Padding has a column beyond the last."""
    records, order = Records(qubits, geometry, room), list[int]()
    for basis, members in plan_words(tuple(words), qubits, geometry):
        for start in range(0, len(members), geometry.most_sums):
            own = members[start : start + geometry.most_sums]
            sums = Sums(len(own), len(own), len(order))
            order += _add_pass(records, words, WordPass(basis, own), sums)
    columns = np.full(room or len(words), room or len(words), np.int32)
    columns[order] = np.arange(len(order))
    return records.finish(geometry.most_sums), columns


def _add_pass(records: Records, words: Sequence[Word], one: WordPass, sums: Sums) -> list[int]:
    """Returns the words, in the order that the kernel takes them."""
    qubits, geometry = records.qubits, records.geometry
    leading = [vector.bit_length() - 1 for vector in one.basis]
    outer = [bit for bit in range(qubits) if bit not in leading]
    width = geometry.padded(len(leading))
    thread_bits, held = width - geometry.register_bits, 1 << geometry.register_bits
    vectors = one.basis + [0] * (width - len(leading)) + [1 << bit for bit in outer]
    bundles = defaultdict(list)
    for number in one.members:
        word = words[number]
        flip = mask_of(place for place, bit in enumerate(leading) if word.x >> bit & 1)
        z = mask_of(place for place, v in enumerate(vectors) if (word.z & v).bit_count() % 2)
        key = flip, (z >> thread_bits) % held, word.y_count % 2
        bundles[key].append((z, number, word.y_count % 4 >= 2))
    cells = Cells(geometry, width)
    rows = [
        (cells.vector(flip), _signs(z, held), odd, records.add("QII", own), len(own))
        for (flip, z, odd), own in bundles.items()
    ]
    items = records.add("IHHII", rows), len(rows)
    records.add_launch(one.basis, mask_of(outer), 0, cells, items, sums)
    return [number for own in bundles.values() for _, number, _ in own]


def _signs(z: int, held: int) -> int:
    return mask_of(register for register in range(held) if (z & register).bit_count() % 2)
