"""The CUDA kernel as a back end: plans its work for a card, and calls its four handlers."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import Array, count_samples
from .._base.pauli_words import Word
from .._kernel.interface import GateSpec, Kernel, PaddedPlan
from ._encoding import encode_backward, encode_forward
from ._geometry import Geometry, most_thread_bits
from ._pauli import encode_overlaps, encode_sum
from ._records import Encoded
from ._tiling import widest_move

SOURCES = Path(__file__).parent / "src"
HANDLERS = tuple(f"adjoint_cuda_{name}" for name in ("forward", "backward", "apply", "overlap"))


@dataclasses.dataclass(frozen=True)
class CudaKernel(Kernel):
    """A padded plan holds two encodings: forward and backward, or sums and overlaps."""

    shared_bytes: int
    """The most shared memory that the card gives a block."""
    thread_bits: int = 8
    """Where the card allows it. Two blocks then share a multiprocessor if there is room, each with
    32 KiB of the state and as much of a costate."""
    run_bytes: int = 64
    most_blocks: int = 2048
    """Enough that their last wave hardly idles a card, and few enough to sum quickly."""
    fallback: Kernel | None = None
    """Runs the gates if one has a matrix that is too wide for the card. Without it, they raise."""
    name: str = "cuda"
    in_place = True

    def geometry(self, dtype: np.dtype) -> Geometry:
        thread_bits = min(self.thread_bits, most_thread_bits(self.shared_bytes))
        return Geometry(np.dtype(dtype).itemsize, thread_bits, self.run_bytes)

    def widest_matrix(self, dtype: np.dtype) -> int:
        """In wires. They must all lie in one tile."""
        return most_thread_bits(self.shared_bytes) + self.geometry(dtype).register_bits

    def _geometry_for(self, gates: GateSpec) -> Geometry | None:
        wires = widest_move(gates.blocks)
        fits = wires <= self.widest_matrix(gates.dtype)
        return self.geometry(gates.dtype).widened(wires) if fits else None

    def _fallback_for(self, gates: GateSpec) -> Kernel:
        if self.fallback is None:
            raise ValueError(
                f"The circuit has a matrix on {widest_move(gates.blocks)} wires, but in "
                f"{gates.dtype} the CUDA kernel has room for {self.widest_matrix(gates.dtype)} on "
                'this card. Pass backend="auto", which runs such a circuit on XLA.'
            )
        return self.fallback

    def plan_gates(self, gates: GateSpec, room: int) -> PaddedPlan | None:
        if (geometry := self._geometry_for(gates)) is None:
            return None
        there, back = encode_forward(gates, geometry, room), encode_backward(gates, geometry, room)
        return PaddedPlan((there.plan, back.plan), (there.sizes, back.sizes))

    def plan_words(
        self, words: Sequence[Word], qubits: int, dtype: np.dtype, room: int
    ) -> PaddedPlan:
        sums = encode_sum(words, qubits, self.geometry(dtype), room)
        overlaps, columns = encode_overlaps(words, qubits, self.geometry(dtype), room)
        return PaddedPlan((sums.plan, overlaps.plan, columns), (sums.sizes, overlaps.sizes))

    def _call(
        self,
        handler: str,
        encoded: Encoded,
        header: Sequence[int],
        rows: int,
        operands: Sequence[jax.Array],
        results: Sequence[tuple[tuple[int, ...], np.dtype]],
        aliases: dict[int, int] | None = None,
    ) -> Sequence[jax.Array]:
        types = [jax.ShapeDtypeStruct(*result) for result in results]
        call = jax.ffi.ffi_call(f"adjoint_cuda_{handler}", types, input_output_aliases=aliases)
        launches = encoded.attribute(header, rows, self.most_blocks)
        return call(encoded.plan, *operands, launches=launches)

    def forward(
        self, gates: GateSpec | PaddedPlan, entries: jax.Array, state: jax.Array | None = None
    ) -> jax.Array:
        if isinstance(gates, PaddedPlan):
            encoded = _unpacked(gates, 0)
        elif geometry := self._geometry_for(gates):
            encoded = encode_forward(gates, geometry)
        else:
            return self._fallback_for(gates).forward(gates, entries, state)
        operands, aliases = ([entries], {}) if state is None else ([entries, state], {2: 0})
        samples, sizes = len(operands[-1]), encoded.sizes
        shapes = (samples, 2**sizes.qubits), (len(entries), 4 * sizes.passes)
        results = [(shape, entries.dtype) for shape in shapes]
        header = *encoded.pass_table, sizes.clears
        return self._call("forward", encoded, header, samples, operands, results, aliases)[0]

    def backward(
        self,
        gates: GateSpec | PaddedPlan,
        to_start: bool,
        entries: jax.Array,
        state: jax.Array,
        costates: jax.Array,
    ) -> Sequence[jax.Array]:
        operands = entries, state, costates
        if isinstance(gates, PaddedPlan):
            encoded = _unpacked(gates, 1)
        elif geometry := self._geometry_for(gates):
            encoded = encode_backward(gates._replace(to_start=to_start), geometry)
        else:
            return self._fallback_for(gates).backward(gates, to_start, *operands)
        count, real = costates.shape[1] // state.shape[1], np.finfo(state.dtype).dtype
        # A pass has four coefficients, and at most four sums.
        rows, width = len(state) * count, 4 * encoded.sizes.passes
        bars = len(state), count, entries.shape[1]
        shapes = state.shape, costates.shape, bars, (len(entries), width)
        results = [(shape, state.dtype) for shape in shapes]
        results += [((rows, width), real), ((encoded.scratch_size(rows, self.most_blocks),), real)]
        header, aliases = encoded.pass_table, {2: 0, 3: 1}
        return self._call("backward", encoded, header, rows, operands, results, aliases)[:3]

    def apply_words(
        self,
        words: Sequence[Word] | PaddedPlan,
        conjugate: bool,
        weights: jax.Array,
        state: jax.Array,
    ) -> Sequence[jax.Array]:
        if isinstance(words, PaddedPlan):
            encoded = _unpacked(words, 0)
        else:
            encoded = encode_sum(words, _qubits(state), self.geometry(state.dtype))
        samples = count_samples(weights, state)
        results = (
            ((samples, state.shape[1]), state.dtype),
            ((samples, 1), weights.dtype),
            ((encoded.scratch_size(samples, self.most_blocks),), weights.dtype),
        )
        return self._call("apply", encoded, [conjugate], samples, (weights, state), results)[:2]

    def overlap_words(
        self, words: Sequence[Word] | PaddedPlan, conjugate: bool, left: jax.Array, right: jax.Array
    ) -> jax.Array:
        columns: Array
        if isinstance(words, PaddedPlan):
            encoded, columns = _unpacked(words, 1), words.arrays[2]
        else:
            encoded, columns = encode_overlaps(words, _qubits(left), self.geometry(left.dtype))
        samples, real = count_samples(left, right), np.finfo(left.dtype).dtype
        results = (
            ((samples, len(columns)), real),
            ((encoded.scratch_size(samples, self.most_blocks),), real),
        )
        overlaps = self._call("overlap", encoded, [conjugate], samples, (left, right), results)[0]
        return jnp.take(overlaps, columns, axis=1, mode="fill", fill_value=0)


def _unpacked(plan: PaddedPlan, which: int) -> Encoded:
    assert isinstance(plan.static, tuple)
    return Encoded(plan.arrays[which], plan.static[which])


def _qubits(states: jax.Array) -> int:
    return states.shape[1].bit_length() - 1
