"""The sizes of a tile, and where each of its amplitudes lies in shared memory."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._base.bits import bits_of

WARP_BITS = 5
_MOST_THREAD_BITS = 9
# What a thread holds of a vector, and also the width of shared memory's 32 banks.
_ROW_BYTES = 128
# The shared memory that is kept for sums, beside a tile of the state and one of a costate.
_SUM_BYTES = 32 << 10
# Each bit of a tile's index moves an amplitude to other banks by its own vector. They differ as
# far as they can, so that whichever bits are in registers, the rest still reach every bank.
_BANK_VECTORS = {
    4: (1, 2, 4, 8, 7, 11, 13, 14, 15, 3, 5, 6, 9),
    3: (1, 2, 4, 7, 3, 5, 6, 1, 2, 4, 7, 3),
}


class Geometry(NamedTuple):
    amplitude_bytes: int
    thread_bits: int
    """A block has two to this power of threads, unless the state is too small for so many."""
    run_bytes: int
    """Tiles are gathered in contiguous runs of at least this length."""
    least_thread_bits: int = WARP_BITS

    @property
    def register_bits(self) -> int:
        return (_ROW_BYTES // self.amplitude_bytes).bit_length() - 1

    @property
    def tile_bits(self) -> int:
        return self.thread_bits + self.register_bits

    @property
    def run_bits(self) -> int:
        return (self.run_bytes // self.amplitude_bytes).bit_length() - 1

    @property
    def most_sums(self) -> int:
        """The real numbers that each warp has room to add up."""
        return _SUM_BYTES // (self.amplitude_bytes // 2) >> self.thread_bits - WARP_BITS

    def padded(self, bits: int) -> int:
        """The bits of a tile that holds so many of a state's. The rest are left empty."""
        return max(bits, self.least_thread_bits + self.register_bits)

    def widened(self, bits: int) -> "Geometry":
        """With room in a tile for a matrix on so many wires."""
        return self._replace(thread_bits=max(self.thread_bits, bits - self.register_bits))

    def uniform(self, qubits: int) -> "Geometry":
        """With as many threads in every launch, however few wires its stage stores."""
        bits = self.padded(min(qubits, self.tile_bits))
        return self._replace(least_thread_bits=bits - self.register_bits)


def most_thread_bits(shared_bytes: int) -> int:
    """Of the largest block whose two tiles and sums fit in so much shared memory."""
    threads = (shared_bytes - _SUM_BYTES) // (2 * _ROW_BYTES)
    return min(threads.bit_length() - 1, _MOST_THREAD_BITS)


class Cells:
    """Where each index of a tile lies in shared memory. The map is affine over bits."""

    def __init__(self, geometry: Geometry, bits: int) -> None:
        self._register_bits = held = geometry.register_bits
        self._addresses = [
            (1 << bit >> held << held | vector) * geometry.amplitude_bytes
            for bit, vector in enumerate(_BANK_VECTORS[held][:bits])
        ]
        self.base = 0

    def vector(self, index: int) -> int:
        """What to xor with a `Cell` of src/plan.h, to flip these bits of its index."""
        return functools.reduce(
            operator.xor, (self._addresses[bit] for bit in bits_of(index)), index << 16
        )

    def flip(self, target: int, control: int, value: int) -> None:
        """Runs an X or a CNOT, with no move of data. All three are masks."""
        address = self._addresses[target.bit_length() - 1]
        if control:
            self._addresses[control.bit_length() - 1] ^= address
        if not value:
            self.base ^= address

    def across_banks(self, bits: Iterable[int]) -> list[int]:
        """The bits, with the earliest first that take neighbouring threads to different banks."""
        first: list[int] = []
        rest: list[int] = []
        reached = {0}
        for bit in bits:
            step = self._addresses[bit] % _ROW_BYTES
            (rest if step in reached else first).append(bit)
            reached |= {bank ^ step for bank in reached}
        return first + rest

    def layout(self, threads: Sequence[int], registers: Sequence[int]) -> list[int]:
        """The `Layout` of src/plan.h, from the bits of the tile that each of the two stands for."""
        own, held = ([self.vector(1 << bit) for bit in bits] for bits in (threads, registers))
        return [*filled(own, _MOST_THREAD_BITS), self.base, 0, 0, *filled(held, 4)]

    def in_order(self) -> list[int]:
        """The layout in which the threads take the tile's lowest bits."""
        bits = range(len(self._addresses))
        return self.layout(bits[: -self._register_bits], bits[-self._register_bits :])


def filled(numbers: Sequence[int], length: int) -> list[int]:
    return [*numbers, *[0] * (length - len(numbers))]
