"""Collects the records of src/plan.h into one operand, and describes launches to the host.

The host sees only the sizes of the launches. If those are padded, many plans have the same sizes,
and so one compiled program runs them all.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.arrays import Array, room_for
from ._geometry import Cells, Geometry, filled

NONE = 2**32 - 1
_MOST_PARTIAL_SUMS = 1 << 22
_TILE, _PASS = struct.Struct("<QII16Q32I8I"), struct.Struct("<4I")
_EMPTY_PASS = 0, 0, 0, NONE
_FEWEST_LAUNCHES = 16
# Few plans take more 32-bit words than this for each matrix entry or Pauli word.
_WORDS_PER_ITEM = 16


class Launch(NamedTuple):
    """Bounds on the counts of a `Tile` of src/plan.h."""

    thread_bits: int
    outer_bits: int
    sum_count: int
    partial_count: int
    """The length of each part's row of partial sums."""

    def part_bits(self, rows: int, most_blocks: int) -> int:
        """By sizes alone, so that sums have the same order in every run."""
        blocks = min(most_blocks, _MOST_PARTIAL_SUMS // max(self.partial_count, 1))
        return min(self.outer_bits, max((blocks // max(rows, 1)).bit_length() - 1, 0))


class Sizes(NamedTuple):
    """All that the host knows of a plan, which ends with its passes and then its launches."""

    qubits: int
    launches: tuple[Launch, ...]
    passes: int
    clears: bool = False
    """Whether the state must be zeroed first, since some of its wires may never be stored."""


class Encoded(NamedTuple):
    plan: Array
    sizes: Sizes

    def attribute(self, header: Sequence[int], rows: int, most_blocks: int) -> np.ndarray:
        """`header` is what the handler reads before its launches."""
        numbers = [len(self.plan), self.sizes.qubits, *header]
        for number, one in enumerate(self.sizes.launches):
            numbers += self._first_tile + number * _TILE.size // 4, one.thread_bits
            numbers += one.part_bits(rows, most_blocks), one.sum_count, one.partial_count
        return np.array(numbers, np.int64)

    @property
    def pass_table(self) -> tuple[int, int]:
        """Its place and length."""
        return self._first_tile - self.sizes.passes * _PASS.size // 4, self.sizes.passes

    @property
    def _first_tile(self) -> int:
        return len(self.plan) - len(self.sizes.launches) * _TILE.size // 4

    def scratch_size(self, rows: int, most_blocks: int) -> int:
        sizes = (
            one.partial_count * rows << one.part_bits(rows, most_blocks)
            for one in self.sizes.launches
        )
        return max(sizes, default=0)


class Sums(NamedTuple):
    """What a launch adds up, as in a `Tile`."""

    sum_count: int = 0
    partial_count: int = 0
    first_total: int = 0
    matrices: int = 0


class Records:
    """With `room`, the padded number of entries or words, every size is padded too."""

    def __init__(self, qubits: int, geometry: Geometry, room: int | None) -> None:
        self.qubits, self._room = qubits, room
        self.geometry = geometry.uniform(qubits) if room else geometry
        self._bytes, self._tiles = bytearray(), bytearray()
        self._launches: list[Launch] = []

    def add(self, form: str, rows: Sequence[Sequence[int]]) -> int:
        """Appends an array of records, packed as `struct` does, and returns its place."""
        place, record = len(self._bytes) // 4, struct.Struct("<" + form)
        self._bytes += b"".join(record.pack(*row) for row in rows)
        self._bytes += bytes(-len(self._bytes) % 16)
        return place

    def add_launch(
        self,
        offsets: Sequence[int],
        outer: int,
        fresh: int,
        leaving: Cells,
        items: tuple[int, int],
        sums: Sums,
    ) -> None:
        """`offsets` has the xor to a state's index for each bit of the tile, the lowest first.

        `items` is the place and the number of its steps or bundles.
        """
        bits, outer_bits = self.geometry.padded(len(offsets)), outer.bit_count()
        head = outer, fresh, 2**bits - 2 ** len(offsets), *filled(offsets, 16)
        layouts = Cells(self.geometry, bits).in_order() + leaving.in_order()
        self._tiles += _TILE.pack(*head, *layouts, 2**outer_bits, *items, *sums, 0)
        self._launches.append(Launch(bits - self.geometry.register_bits, outer_bits, *sums[:2]))

    def finish(self, most_sums: int, passes: Sequence[Sequence[int]] | None = None) -> Encoded:
        """`most_sums` bounds the `sum_count` of any plan of this kind. Words have no passes."""
        body, launches = bytes(self._bytes), tuple(self._launches)
        # An empty pass gives a sweep with no steps something to launch.
        pass_count = 0 if passes is None else max(len(passes), 1)
        if self._room:
            body = body.ljust(room_for(len(body), 4 * _WORDS_PER_ITEM * self._room), b"\0")
            pass_count = pass_count and room_for(pass_count, self._room // 4)
            launches = (self._largest(most_sums),) * room_for(len(launches), _FEWEST_LAUNCHES)
        rows = [*(passes or ()), *[_EMPTY_PASS] * pass_count][:pass_count]
        table = b"".join(_PASS.pack(*row) for row in rows)
        plan = body + table + self._tiles.ljust(len(launches) * _TILE.size, b"\0")
        return Encoded(np.frombuffer(plan, np.uint32), Sizes(self.qubits, launches, pass_count))

    def _largest(self, most_sums: int) -> Launch:
        """A launch that is large enough for any stage on so many qubits."""
        outer_bits = max(self.qubits - self.geometry.tile_bits, 0)
        partials = max((one.partial_count for one in self._launches), default=0)
        # Twice the warps' sums leaves room for the cotangents of a few wide diagonals.
        partial_room = most_sums and room_for(partials, 2 * most_sums)
        return Launch(self.geometry.least_thread_bits, outer_bits, most_sums, partial_room)
