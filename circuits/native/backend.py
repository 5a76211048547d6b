"""The C++ kernel as a back end: finds it on first use, and calls its handlers."""

import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._base.arrays import Array, count_samples, padded, room_for
from .._base.ffi import KernelUnavailable, load_handlers
from .._base.pauli_words import Word
from .._kernel.interface import Arrays, GateSpec, Kernel, PaddedPlan
from .._kernel.series import WordSum
from ._encoding import encode, encode_words
from ._tiling import plan_tiles

_HANDLERS = [
    f"adjoint_{name}"
    for name in ("forward", "backward", "pauli_apply", "pauli_overlap", "series", "sparse")
]
_REMEDY = (
    "It does not build on Windows: use WSL"
    if sys.platform == "win32"
    else "Install a C++17 compiler (GCC or Clang), and reinstall adjoint with pip's "
    "--force-reinstall --no-cache-dir"
)
_PLAN_PER_ENTRY = 16
"""32-bit integers. Few plans take more than this many for each of their entries."""
_SCRATCH_GAP = 40  # as in series.h
_VECTOR_BYTES = {"baseline": 16, "avx2": 32, "avx512": 64}


@dataclasses.dataclass(frozen=True)
class CpuKernel(Kernel):
    name: str
    """The instruction set."""
    in_place = True
    carries_tangents = True
    undoes_channels = True

    @property
    def vector_bytes(self) -> int:
        return _VECTOR_BYTES[self.name]

    def _call(
        self,
        handler: str,
        operands: Sequence[Array],
        results: Sequence[tuple[tuple[int, ...], np.dtype]],
        aliases: dict[int, int] | None = None,
        **flags: bool,
    ) -> Arrays:
        types = [jax.ShapeDtypeStruct(*result) for result in results]
        call = jax.ffi.ffi_call(handler, types, input_output_aliases=aliases)
        return call(*operands, vector_bytes=np.int64(self.vector_bytes), **flags)

    def _encode(self, gates: GateSpec, quick: bool = False) -> np.ndarray:
        blocks, dtype, from_zero, trained, _ = gates
        stages = plan_tiles(blocks, dtype.itemsize, self.vector_bytes, from_zero, quick)
        return encode(blocks, stages, trained)

    def plan_gates(self, gates: GateSpec, room: int) -> PaddedPlan:
        plan = self._encode(gates, quick=True)
        size = room_for(len(plan), _PLAN_PER_ENTRY * room)
        return PaddedPlan(padded(plan, size), gates.blocks.qubits)

    def plan_choices(self, runs: Sequence[GateSpec]) -> list[PaddedPlan]:
        plans = [self._encode(gates) for gates in runs]
        size = max(map(len, plans))
        return [PaddedPlan(padded(plan, size), runs[0].blocks.qubits) for plan in plans]

    def plan_words(
        self, words: Sequence[Word], qubits: int, dtype: np.dtype, room: int
    ) -> PaddedPlan:
        return PaddedPlan(padded(encode_words(words), 4 * room + 2), room)

    def _planned(self, gates: GateSpec | PaddedPlan) -> tuple[Array, Any]:
        """The plan, and the number of qubits."""
        return (self._encode(gates), gates.blocks.qubits) if isinstance(gates, GateSpec) else gates

    def forward(
        self, gates: GateSpec | PaddedPlan, entries: jax.Array, state: jax.Array | None = None
    ) -> jax.Array:
        return self.forward_tangents(gates, [entries], [] if state is None else [state])[0]

    def backward(
        self,
        gates: GateSpec | PaddedPlan,
        to_start: bool,
        entries: jax.Array,
        state: jax.Array,
        costates: jax.Array,
    ) -> Arrays:
        return self.backward_tangents(gates, to_start, [entries], [state], [costates])

    def forward_tangents(
        self, gates: GateSpec | PaddedPlan, entries: Arrays, states: Arrays
    ) -> Arrays:
        plan, qubits = self._planned(gates)
        samples = count_samples(*entries, *states)
        widths = [2**qubits * own.shape[1] // max(1, entries[0].shape[1]) for own in entries]
        results = [((samples, width or 2**qubits), entries[0].dtype) for width in widths]
        aliases = {1 + len(entries) + i: i for i in range(len(states))}
        return self._call("adjoint_forward", [plan, *entries, *states], results, aliases)

    def backward_tangents(
        self,
        gates: GateSpec | PaddedPlan,
        to_start: bool,
        entries: Arrays,
        states: Arrays,
        costates: Arrays,
    ) -> Arrays:
        (samples, size), width, parts = states[0].shape, entries[0].shape[1], len(entries)
        count = costates[0].shape[1] // size
        shapes = [x.shape for x in (*states, *costates)] + [(samples, count * width)] * parts
        found = self._call(
            "adjoint_backward",
            [self._planned(gates)[0], *entries, *states, *costates],
            [(shape, states[0].dtype) for shape in shapes],
            {1 + parts + i: i for i in range(2 * parts)},
            to_start=to_start,
        )
        return [*found[:-parts], *(bars.reshape(samples, count, width) for bars in found[-parts:])]

    def apply_words(
        self,
        words: Sequence[Word] | PaddedPlan,
        conjugate: bool,
        weights: jax.Array,
        state: jax.Array,
    ) -> Arrays:
        operands = _planned_words(words)[0], weights, state
        samples = count_samples(weights, state)
        results = ((samples, state.shape[1]), state.dtype), ((samples, 1), weights.dtype)
        return self._call(
            "adjoint_pauli_apply", operands, results, conjugate=conjugate, transposed=False
        )

    def overlap_words(
        self, words: Sequence[Word] | PaddedPlan, conjugate: bool, left: jax.Array, right: jax.Array
    ) -> jax.Array:
        plan, count = _planned_words(words)
        results = [((count_samples(left, right), count), np.finfo(left.dtype).dtype)]
        return self._call(
            "adjoint_pauli_overlap",
            (plan, left, right),
            results,
            conjugate=conjugate,
            transposed=False,
        )[0]

    def series(
        self,
        word_sum: WordSum,
        trained: bool,
        weights: jax.Array,
        schedule: jax.Array,
        *vectors: jax.Array,
    ) -> Arrays:
        (samples, size), dtype = vectors[0].shape, vectors[0].dtype
        results = [
            ((samples, 3 * len(vectors) * (size + _SCRATCH_GAP)), dtype),
            *[((samples, size), dtype)] * len(vectors),
        ]
        results += [((samples, weights.shape[1]), weights.dtype)] * trained
        operands: list[Array] = [encode_words(word_sum.words), weights, schedule, *vectors]
        return self._call(
            "adjoint_series", operands, results, {3 + i: 1 + i for i in range(len(vectors))}
        )[1:]

    def apply_sparse(self, transposed: bool, *operands: jax.Array) -> jax.Array:
        if not operands[1].dtype == operands[2].dtype == np.int32:
            return super().apply_sparse(transposed, *operands)
        result = (count_samples(*operands), operands[3].shape[1]), operands[3].dtype
        return self._call("adjoint_sparse", operands, [result], None, transposed=transposed)[0]


def _planned_words(words: Sequence[Word] | PaddedPlan) -> tuple[Array, Any]:
    """The plan, and the number of weights."""
    if isinstance(words, PaddedPlan):
        return words.arrays, words.static
    return encode_words(words), len(words)


@functools.cache
def _load() -> int | str:
    """The widest vector that the kernel can use here, or why there is no kernel."""
    library = load_handlers(f"{__package__}._kernel", _HANDLERS, "cpu", _REMEDY)
    return library if isinstance(library, str) else int(library.adjoint_vector_bytes())


def available_kernels() -> list[CpuKernel]:
    """One for each instruction set that this processor runs, the fastest last."""
    widest = _load()
    if isinstance(widest, str):
        raise KernelUnavailable(f"The native kernel is not available: {widest}.")
    return [CpuKernel(name) for name, width in _VECTOR_BYTES.items() if width <= widest]


def find_kernel() -> CpuKernel:
    """The fastest kernel, or the one that `ADJOINT_INSTRUCTION_SET` names."""
    kernels = available_kernels()
    name = os.environ.get("ADJOINT_INSTRUCTION_SET") or kernels[-1].name
    if CpuKernel(name) not in kernels:
        raise ValueError(
            f"ADJOINT_INSTRUCTION_SET is {name!r}, but this processor runs "
            f"{', '.join(kernel.name for kernel in kernels)}. Choose one, or unset it."
        )
    return CpuKernel(name)
