"""What the CUDA kernel must do on a card before it is trusted: agree with XLA, and race it."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._gpu.check import Verdict, best_times

from .._base.arrays import mixed_dtypes, room_for
from .._base.ffi import register_handlers
from .._base.pauli_words import Word
from .._gates import constructors as gates
from .._gates.circuit import Circuit
from .._kernel.interface import GateSpec, Kernel
from .._plan.blocks import blocks_of
from .._xla import tuning
from .._xla.backend import XlaKernel
from ..cuda.backend import HANDLERS, CudaKernel

# Several tiles, and so several stages, in either precision.
_QUBITS = 14
# So few that each takes several tiles, as on a large state.
_BLOCKS = 4
_TOLERANCES = {np.complex64: 2e-4, np.complex128: 1e-11}
_XLA = XlaKernel(tuning.for_gpu)
# A user's program calls the kernel from a CUDA graph. XLA would make none of one as short as ours.
_IN_A_GRAPH = {"xla_gpu_graph_min_graph_size": 1}

_Results = dict[str, jax.Array]


def compare(library: Path, kernel: CudaKernel, platform: str, timed_qubits: int) -> Verdict:
    register_handlers(library, HANDLERS, platform)
    with (
        jax.default_device(jax.local_devices(backend=platform)[0]),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        mixed_dtypes(),
    ):
        small, few_blocks = _Problem(_QUBITS, 2), dataclasses.replace(kernel, most_blocks=_BLOCKS)
        expected = small.program(_XLA, np.complex128)()
        for dtype in _TOLERANCES:
            for padded in False, True:
                found = small.program(few_blocks, dtype, padded)()
                if fault := small.find_fault(found, expected, dtype):
                    return Verdict(False, fault)

        large = _Problem(timed_qubits, 1)
        calls = [large.program(one, np.complex64) for one in (kernel, _XLA)]
        jax.block_until_ready([call() for call in calls])
        seconds = best_times(*calls)
        # Compared last, when XLA replays a graph that it has recorded.
        fault = large.find_fault(calls[0](), calls[1](), np.complex64)
        return Verdict(not fault, fault, *seconds)


def _circuit(qubits: int) -> Circuit:
    """Two layers, and then every other kind of step that the kernel has."""
    rng, last = np.random.default_rng(0), qubits - 1
    unitary = np.linalg.qr(rng.normal(size=(4, 4)) + 1j * rng.normal(size=(4, 4)))[0]
    layer = [gates.Rot(*rng.normal(size=3), wires=wire) for wire in range(qubits)]
    layer += [gates.CNOT([wire, wire + 1]) for wire in range(last)]
    others = [
        *(gates.IsingZZ(rng.normal(), [wire, last - wire]) for wire in range(3)),
        gates.CRX(0.7, [last, 0]),
        gates.RY(0.4, 5),
        gates.SingleExcitation(0.9, [1, last - 1]),
        gates.QubitUnitary(unitary, [last, 2]),
        gates.DiagonalQubitUnitary(np.exp(1j * rng.normal(size=8)), [0, 3, last]),
    ]
    return Circuit(qubits, [*layer, *layer, *others])


class _Problem:
    """An energy and its gradient, for a few samples of one circuit."""

    def __init__(self, qubits: int, samples: int) -> None:
        own = _circuit(qubits)._gates
        self.blocks = blocks_of(qubits, own._operations)
        self.words = (*(Word(1 << bit, 0b110 << bit // 2) for bit in range(qubits)), Word(0, 0b101))
        angles = np.asarray(own._angles.flat()) + np.arange(samples)[:, None]
        matrices = np.asarray(own._matrices.flat())

        def with_tangent(angles: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.jvp(self.blocks.entries, (angles, matrices), (angles, matrices[::-1]))

        self.entries, self.tangent = jax.device_get(jax.jit(jax.vmap(with_tangent))(angles))

    def program(self, kernel: Kernel, dtype: type, padded: bool = False) -> Callable[[], _Results]:
        """With `padded`, on the plans that calls outside `jit` take."""
        blocks, count = self.blocks, len(self.words)
        trained = b"\1" * (blocks.angle_count + blocks.matrix_count)
        spec = GateSpec(blocks, np.dtype(dtype), True, trained)
        inputs = [
            self.entries.astype(dtype),
            np.linspace(0.5, 1, count, dtype=np.finfo(dtype).dtype)[None],
        ]
        gate_plan = word_plan = None
        if padded:
            room = room_for(blocks.entry_count, 1024)
            gate_plan = kernel.plan_gates(spec, room)
            word_plan = kernel.plan_words(self.words, blocks.qubits, spec.dtype, room)
            inputs = [np.pad(rows, [(0, 0), (0, room - rows.shape[1])]) for rows in inputs]
        plan, words = gate_plan or spec, word_plan or self.words

        def run(entries: jax.Array, weights: jax.Array) -> _Results:
            state = kernel.forward(plan, entries)
            costate, energy = kernel.apply_words(words, True, weights, state)
            results = {"energy": energy}
            if len(entries) > 1:  # the timed problem computes only what a user's gradient does
                overlaps = kernel.overlap_words(words, False, costate, state)[:, :count]
                results |= {"state": state, "Pauli sum": costate, "overlap": overlaps}
            bars = kernel.backward(plan, False, entries, state, costate)[2]
            return results | {"gradient": bars[:, 0, : blocks.entry_count]}

        compiled = jax.jit(run, compiler_options=_IN_A_GRAPH)
        return functools.partial(compiled, *map(jnp.asarray, inputs))

    def find_fault(self, found: _Results, expected: _Results, dtype: type) -> str:
        for name in expected:
            ours, right = self._comparable(found, name), self._comparable(expected, name)
            # An energy may be near zero by chance, while its error is that of terms of size one.
            scale = 1 if name == "energy" else abs(right).max()
            if not (gap := abs(ours - right).max() / scale) <= _TOLERANCES[dtype]:
                return f"in {np.dtype(dtype)}, its {name} differs from XLA's by {gap:.2g}"
        return ""

    def _comparable(self, results: _Results, name: str) -> np.ndarray:
        """Back ends agree on a block's cotangent only in the directions that its entries move."""
        values = np.asarray(results[name])
        if name != "gradient":
            return values
        firsts = sorted({block.first_entry for block in self.blocks.blocks})
        return np.add.reduceat((values * self.tangent).real, firsts, axis=1)
