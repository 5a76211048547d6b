"""Compares the CUDA kernel with XLA on the card at hand, once, before it is trusted."""

import concurrent.futures
import dataclasses
import functools

import jax
import numpy as np

from .._base.arrays import mixed_dtypes
from .._base.ffi import KernelUnavailable
from .._base.pauli_words import Word
from .._gates import constructors as gates
from .._gates.circuit import Circuit
from .._kernel.interface import GateSpec
from .._plan.blocks import BlockList, blocks_of
from .._xla import tuning
from .._xla.backend import XlaKernel
from ..cuda.backend import CudaKernel, find_kernel

# Several tiles, and so several stages, in either precision.
_QUBITS = 14
# So few that each takes several tiles, as on a large state.
_BLOCKS = 4
_WORDS = (*(Word(1 << bit, 0b110 << bit // 2) for bit in range(_QUBITS)), Word(0, 0x2801))
_TOLERANCES = {np.complex64: 1e-4, np.complex128: 1e-11}


def checked_cuda_kernel() -> CudaKernel:
    return checked(find_kernel(), "cuda")


def checked(kernel: CudaKernel, platform: str) -> CudaKernel:
    if fault := _find_fault(kernel, platform):
        raise KernelUnavailable(
            f'The CUDA kernel failed its check on this card: {fault}. Pass backend="auto".'
        )
    return kernel


@functools.cache
def _find_fault(kernel: CudaKernel, platform: str) -> str | None:
    # The caller is in the middle of lowering a program, and a new thread is not.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(_compare, kernel, platform).result()


def _compare(kernel: CudaKernel, platform: str) -> str | None:
    with (
        jax.default_device(jax.local_devices(backend=platform)[0]),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        mixed_dtypes(),
    ):
        expected = _expected()
        for dtype, tolerance in _TOLERANCES.items():
            try:
                found = _exercise(dataclasses.replace(kernel, most_blocks=_BLOCKS), dtype)
            except (jax.errors.JaxRuntimeError, FloatingPointError) as error:
                return str(error)
            for name, right in expected.items():
                if not (gap := abs(found[name] - right).max() / abs(right).max()) <= tolerance:
                    return f"in {np.dtype(dtype)}, its {name} differs from XLA's by {gap:.2g}"
    return None


def _circuit() -> Circuit:
    """Every kind of step that the kernel has."""
    rng, last = np.random.default_rng(0), _QUBITS - 1
    unitary = np.linalg.qr(rng.normal(size=(4, 4)) + 1j * rng.normal(size=(4, 4)))[0]
    return Circuit(
        _QUBITS,
        [
            *(gates.Rot(*rng.normal(size=3), wires=wire) for wire in range(_QUBITS)),
            *(gates.CNOT([wire, wire + 1]) for wire in range(last)),
            *(gates.IsingZZ(rng.normal(), [wire, last - wire]) for wire in range(3)),
            gates.CRX(0.7, [last, 0]),
            gates.RY(0.4, 5),
            gates.SingleExcitation(0.9, [1, 8]),
            gates.QubitUnitary(unitary, [last, 2]),
            gates.DiagonalQubitUnitary(np.exp(1j * rng.normal(size=8)), [0, 6, last]),
        ],
    )


@functools.cache
def _inputs() -> tuple[BlockList, np.ndarray, np.ndarray]:
    """The blocks, and for two samples their entries and a tangent of those."""
    own = _circuit()._gates
    blocks = blocks_of(_QUBITS, own._operations)
    angles = np.asarray(own._angles.flat()) + np.array([[0.0], [1.0]])
    matrices = np.asarray(own._matrices.flat())

    def with_tangent(angles: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(blocks.entries, (angles, matrices), (angles, matrices[::-1]))

    entries, tangents = jax.device_get(jax.jit(jax.vmap(with_tangent))(angles))
    return blocks, entries, tangents


@functools.cache
def _expected() -> dict[str, np.ndarray]:
    return _exercise(XlaKernel(tuning.for_gpu), np.complex128)


def _exercise(kernel: CudaKernel | XlaKernel, dtype: type) -> dict[str, np.ndarray]:
    blocks, entries, tangent = _inputs()
    trained = b"\1" * (blocks.angle_count + blocks.matrix_count)
    spec = GateSpec(blocks, np.dtype(dtype), True, trained)
    weights = np.linspace(0.5, 1, len(_WORDS), dtype=np.finfo(dtype).dtype)[None]

    def run(entries: jax.Array, weights: jax.Array) -> dict[str, jax.Array]:
        state = kernel.forward(spec, entries)
        costate, energy = kernel.apply_words(_WORDS, True, weights, state)
        overlaps = kernel.overlap_words(_WORDS[-3:], False, costate, state)
        bars = kernel.backward(spec, False, entries, state, costate)[2]
        return {
            "state": state,
            "Pauli sum": costate,
            "energy": energy,
            "overlap": overlaps,
            "gradient": bars[:, 0],
        }

    found = jax.device_get(jax.jit(run)(entries.astype(dtype), weights))
    # The back ends agree on a block's cotangent only in the directions that its entries can move.
    firsts = sorted({block.first_entry for block in blocks.blocks})
    return found | {"gradient": np.add.reduceat((found["gradient"] * tangent).real, firsts, axis=1)}
