"""The kernel's four operations on one random circuit, beside the dense reference.

They are called outside `jit`, so each buffer is an allocation of its own, which a sanitizer guards.
`python -m tests.circuits.cuda.trial LIBRARY` runs the trials on that build of the emulation.
"""

import functools
import sys

import jax
import numpy as np

from adjoint.circuits._base.arrays import room_for
from adjoint.circuits._base.ffi import register_handlers
from adjoint.circuits._base.pauli_words import Word
from adjoint.circuits._kernel.interface import GateSpec
from adjoint.circuits._plan.blocks import blocks_of
from adjoint.circuits.cuda.backend import HANDLERS, CudaKernel

from .. import random_inputs as rand
from .. import reference as ref


def wide_ops(rng, qubits):
    """Given matrices of every width that takes another path, with and without controls."""
    ops = []
    for name, width, controls in [
        *(("QubitUnitary", *case) for case in [(1, 0), (1, 3), (2, 0), (3, 1), (7, 0), (2, 7)]),
        *(
            ("DiagonalQubitUnitary", *case)
            for case in [(1, 0), (2, 2), (5, 1), (min(qubits, 10), 0)]
        ),
        *(("RY", 1, 8), ("IsingZZ", 2, 6), ("PauliX", 1, 8), ("SingleExcitation", 2, 5)),
    ]:
        if width + controls <= qubits:
            wires = rng.permutation(qubits).tolist()
            own, values = wires[width : width + controls], rng.integers(2, size=controls).tolist()
            op = rand.random_op(rng, name, wires[:width])
            ops.append(op._replace(controls=tuple(own), values=tuple(values)))
    return ops


class Trial:
    def __init__(self, qubits, dtype, from_zero, every_gate=True):
        rng = np.random.default_rng(qubits)
        self.qubits, self.dtype, self.from_zero = qubits, np.dtype(dtype), from_zero
        self.ops = [rand.random_op(rng, "Rot", [wire]) for wire in range(qubits)]
        # With CNOTs, a thread takes a tile out of other cells than it put it in.
        self.ops += [rand.random_op(rng, "CNOT", [wire, wire + 1]) for wire in range(qubits - 1)]
        self.ops += rand.random_ops(rng, qubits) * every_gate + wide_ops(rng, qubits)
        self.start = None if from_zero else rand.random_state(rng, qubits)
        self.words = ["", *rand.random_words(rng, qubits, 14), "Z0"]
        self.weights = rng.normal(size=len(self.words))
        self.costates = np.stack([rand.random_state(rng, qubits) for _ in range(2)])
        self.blocks = blocks_of(
            qubits, (gates := rand.circuit_of(qubits, self.ops)._gates)._operations
        )
        self.point = np.asarray(gates._angles.flat()), np.asarray(gates._matrices.flat())
        self.direction = rand.random_direction(rng, self.point)
        self.entries, self.tangent = jax.jit(
            lambda *arguments: jax.jvp(self.blocks.entries, *arguments)
        )(self.point, self.direction)

    def _state(self, point):
        ops, matrices = rand.with_angles(self.ops, point[0]), point[1]
        for place, op in enumerate(ops):
            if "Unitary" in op.name:
                own, matrices = np.split(matrices, [op.option.size])
                ops[place] = op._replace(option=own.reshape(op.option.shape))
        return ref.run(self.qubits, ops, self.start)

    @functools.cached_property
    def expected(self):
        state = self._state(self.point)
        images = np.stack([ref.apply_pauli_sum([1], [word], state) for word in self.words])
        image = self.weights @ images
        tangent = ref.slope(self._state, self.point, self.direction, 1e-4)
        expected = {
            "state": state,
            "image": image.conj(),
            "energy": np.vdot(state, image).real,
            "overlaps": (images @ self.costates[0].conj()).real,
            "slopes": (self.costates @ tangent).real,
        }
        if not self.from_zero:
            expected |= {"start": self.start, "invariants": self.costates @ state}
        return expected

    def run(self, kernel, padded=False):
        """With `padded`, on the plans that calls outside `jit` take."""

        def row(array, width=0):
            return np.pad(np.ravel(array), (0, max(width - array.size, 0)))[None].astype(self.dtype)

        bits = {wire: self.qubits - 1 - wire for wire in range(self.qubits)}
        words = [Word.parse(word).moved(bits) for word in self.words]
        blocks, zero = self.blocks, self.from_zero
        trained = b"\1" * (blocks.angle_count + blocks.matrix_count)
        gates = GateSpec(blocks, np.dtype(self.dtype), zero, trained, not zero)
        if room := padded * room_for(blocks.entry_count, 1024):
            gates = kernel.plan_gates(gates, room)
            words = kernel.plan_words(words, self.qubits, self.dtype, room)
        entries = row(self.entries, room)
        state = kernel.forward(gates, entries, None if zero else row(self.start))
        image, energy = kernel.apply_words(words, True, row(self.weights, room).real, state)
        overlaps = kernel.overlap_words(words, False, row(self.costates[0]), state)
        back = kernel.backward(gates, not zero, entries, state, row(self.costates))
        (state,), (image,), ((energy,),), (overlaps,), (start,), (costates,), (bars,) = (
            jax.device_get((state, image, energy, overlaps, *back))
        )
        overlaps, after_words = np.split(overlaps, [len(self.words)])
        bars, after_entries = np.split(bars, [blocks.entry_count], axis=1)
        assert not after_words.any()
        assert not after_entries.any()
        found = {"state": state, "image": image, "energy": energy, "overlaps": overlaps}
        found["slopes"] = (bars @ np.asarray(self.tangent)).real
        if not zero:
            found |= {"start": start, "invariants": costates.reshape(2, -1) @ self.start}
        return found

    def check(self, found):
        rand.assert_close(found, self.expected, 1e-10 if self.dtype == np.complex128 else 1e-5)


trial = functools.cache(Trial)
# States of several tiles with two warps, and states that do not fill one warp.
CASES = [(12, "complex64", True), (11, "complex128", False), (3, "complex64", False)]
# Few blocks, so that each takes several tiles, as on a large state.
KERNEL = CudaKernel(227 << 10, thread_bits=6, most_blocks=2)

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    register_handlers(sys.argv[1], HANDLERS, "cpu")
    for case in CASES:
        trial(*case).check(trial(*case).run(KERNEL))
    trial(*CASES[-1]).check(trial(*CASES[-1]).run(KERNEL, padded=True))
    print("All trials agree.")
