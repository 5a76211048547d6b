"""The CUDA kernel as a back end: finds it on first use, and calls its four handlers."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from .._base.arrays import count_samples, take
from .._base.ffi import KernelUnavailable, load_handlers
from .._base.pauli_words import Word
from .._kernel.interface import GateSpec, Kernel, PaddedPlan
from ._encoding import encode_backward, encode_forward, scratch_widths
from ._geometry import Geometry
from ._pauli import encode_overlaps, encode_sum
from ._records import Encoded

HANDLERS = tuple(f"adjoint_cuda_{name}" for name in ("forward", "backward", "apply", "overlap"))
_REMEDY = "Reinstall adjoint with pip's --force-reinstall --no-cache-dir"


@dataclasses.dataclass(frozen=True)
class CudaKernel(Kernel):
    """The defaults suit every card from sm_80 on: two blocks share a multiprocessor where there is
    room, each with 32 KiB of the state and as much of a costate.
    """

    thread_bits: int = 8
    run_bytes: int = 64
    most_blocks: int = 2048
    """Enough that their last wave hardly idles a card, and few enough to sum quickly."""
    name = "cuda"
    in_place = True

    def geometry(self, dtype: np.dtype) -> Geometry:
        return Geometry(np.dtype(dtype).itemsize, self.thread_bits, self.run_bytes)

    def _call(
        self,
        handler: str,
        encoded: Encoded,
        rows: int,
        operands: Sequence[jax.Array],
        results: Sequence[tuple[tuple[int, ...], np.dtype]],
        aliases: dict[int, int] | None = None,
    ) -> Sequence[jax.Array]:
        types = [jax.ShapeDtypeStruct(*result) for result in results]
        call = jax.ffi.ffi_call(f"adjoint_cuda_{handler}", types, input_output_aliases=aliases)
        return call(encoded.plan, *operands, launches=encoded.attribute(rows, self.most_blocks))

    def forward(
        self, gates: GateSpec | PaddedPlan, entries: jax.Array, state: jax.Array | None = None
    ) -> jax.Array:
        assert isinstance(gates, GateSpec)
        blocks = gates.blocks
        encoded = encode_forward(blocks, self.geometry(entries.dtype), state is None)
        operands, aliases = ([entries], {}) if state is None else ([entries, state], {2: 0})
        samples = len(operands[-1])
        shapes = (samples, 2**blocks.qubits), (len(entries), scratch_widths(encoded)[0])
        results = [(shape, entries.dtype) for shape in shapes]
        return self._call("forward", encoded, samples, operands, results, aliases)[0]

    def backward(
        self,
        gates: GateSpec | PaddedPlan,
        to_start: bool,
        entries: jax.Array,
        state: jax.Array,
        costates: jax.Array,
    ) -> Sequence[jax.Array]:
        assert isinstance(gates, GateSpec)
        blocks, _, from_zero, trained, _ = gates
        encoded = encode_backward(blocks, self.geometry(state.dtype), from_zero, trained, to_start)
        count, real = costates.shape[1] // state.shape[1], np.finfo(state.dtype).dtype
        rows, (coefficients, totals) = len(state) * count, scratch_widths(encoded)
        bars = len(state), count, entries.shape[1]
        shapes = state.shape, costates.shape, bars, (len(entries), coefficients)
        results = [(shape, state.dtype) for shape in shapes]
        results += [((rows, totals), real), ((encoded.scratch_size(rows, self.most_blocks),), real)]
        operands = entries, state, costates
        return self._call("backward", encoded, rows, operands, results, {2: 0, 3: 1})[:3]

    def apply_words(
        self,
        words: Sequence[Word] | PaddedPlan,
        conjugate: bool,
        weights: jax.Array,
        state: jax.Array,
    ) -> Sequence[jax.Array]:
        assert not isinstance(words, PaddedPlan)
        encoded = encode_sum(words, _qubits(state), self.geometry(state.dtype), conjugate)
        samples = count_samples(weights, state)
        results = (
            ((samples, state.shape[1]), state.dtype),
            ((samples, 1), weights.dtype),
            ((encoded.scratch_size(samples, self.most_blocks),), weights.dtype),
        )
        return self._call("apply", encoded, samples, (weights, state), results)[:2]

    def overlap_words(
        self, words: Sequence[Word] | PaddedPlan, conjugate: bool, left: jax.Array, right: jax.Array
    ) -> jax.Array:
        assert not isinstance(words, PaddedPlan)
        encoded, order = encode_overlaps(words, _qubits(left), self.geometry(left.dtype), conjugate)
        samples, real = count_samples(left, right), np.finfo(left.dtype).dtype
        results = (
            ((samples, len(words)), real),
            ((encoded.scratch_size(samples, self.most_blocks),), real),
        )
        overlaps = self._call("overlap", encoded, samples, (left, right), results)[0]
        return take(overlaps.T, np.argsort(order)).T


def _qubits(states: jax.Array) -> int:
    return states.shape[1].bit_length() - 1


@functools.cache
def _load() -> str | None:
    """Why there is no kernel, if there is none."""
    library = load_handlers(f"{__package__}._kernel", HANDLERS, "cuda", _REMEDY)
    return library if isinstance(library, str) else None


def find_kernel() -> CudaKernel:
    if reason := _load():
        raise KernelUnavailable(
            f"The CUDA kernel is not available: {reason}. To build it, nvcc must be on PATH or "
            'under CUDA_HOME. To do without it, pass backend="auto".'
        )
    return CudaKernel()
