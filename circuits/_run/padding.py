"""Outside `jit`, turns a call's structure into data, so that a new circuit compiles nothing.

The kernel reads its plan as an operand. With that and the numbers padded to a few sizes, one
compiled program serves every circuit of about the same length on as many wires.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from adjoint._tracing.placement import committed_devices, default_device
from adjoint._tracing.regroup import regroup
from adjoint._trees import PyTree

from .._base.arrays import Array, is_traced, room_for
from .._dispatch.backend import Backend, platform_of
from .._dispatch.plans import pack_gates
from .._gates.gate import Gate
from .._gates.parameters import Parameters
from .._gates.table import Takes
from .._kernel.interface import GateSpec
from .._measure.measurements import Measurement, Result
from .._measure.padded import pad_measurements
from .._plan.blocks import blocks_of
from .execute import check_call, precision_of
from .gate_run import PaddedBlocks
from .open_circuit import is_open
from .rounding import is_deep

_FEWEST_ROWS = 256
_MOST_MATRIX_ENTRIES = 1 << 16


class PaddedCall(NamedTuple):
    gates: Gate
    """The gates that prepare the state, and an angle for each row of `blocks`."""
    blocks: PaddedBlocks
    measurements: list[Measurement]
    unpad: Callable[[Sequence[Result]], list[Result]]
    """From the results of these measurements to those that were asked for."""


def pad_call(
    qubits: int,
    gates: Gate,
    measurements: Sequence[Measurement],
    initial_state: Array | None,
    key: jax.Array | None,
    backend: Backend,
) -> PaddedCall | None:
    """`None` if the call must be compiled for its own structure.

    Pulses, users' gates and traced matrices are JAX functions, and not data. NumPy would gather
    inputs that are spread over devices. A mixed state has its own plans. And a kernel may decline
    any circuit.
    """
    if gates._operations.has_functions or not gates._matrices.is_known:
        return None
    if is_open(gates, measurements, initial_state):
        return None
    numbers = gates._angles.pieces, gates._matrices.pieces, gates._payloads
    devices = _devices_of((numbers, measurements, initial_state, key))
    is_spread = len(devices) > 1 or not jax.sharding.get_abstract_mesh().empty
    if is_spread or gates._matrices.size > _MOST_MATRIX_ENTRIES:
        return None
    dtype = precision_of(gates, initial_state)
    check_call(qubits, gates, measurements, initial_state, dtype, backend)
    blocks, angles = blocks_of(qubits, gates._operations), gates._angles
    if (matrices := blocks.known_matrix_entries(gates._matrices, dtype)) is None:
        return None

    kernel = backend.on(platform_of(*devices or [default_device()]))
    preparations = [op for op, _ in gates._taking(Takes.STATE)]
    from_zero = initial_state is None and not preparations
    trained = angles.spread(jax.tree.map(is_traced, angles)).tobytes()
    rows = room_for(blocks.entry_count // 4, _FEWEST_ROWS)
    plans = pack_gates(kernel, GateSpec(blocks, dtype, from_zero, trained, not from_zero), 4 * rows)
    if plans is None:
        return None
    if devices:  # The only committed input may be one that NumPy copies, such as a matrix.
        plans = dataclasses.replace(plans, data=jax.device_put(plans.data, *devices))

    positions, places, scales, table = blocks.padded_tables(matrices, rows)
    is_wide = any(jax.typeof(piece).dtype == np.float64 for piece in angles.pieces)
    real = np.dtype(np.float64) if is_wide else np.finfo(dtype).dtype
    by_row = regroup(angles.pieces, angles.order[positions], places, [((rows,), real)])
    return PaddedCall(
        Gate(preparations, Parameters(by_row), None, gates._payloads),
        PaddedBlocks(scales, table, plans, qubits, is_deep(len(gates._operations), dtype)),
        *pad_measurements(kernel, measurements, qubits, dtype),
    )


def _devices_of(inputs: PyTree) -> set[jax.Device]:
    has_no_choice = jax.default_backend() == "cpu" and jax.device_count() == 1
    return set() if has_no_choice else committed_devices(jax.tree.leaves(inputs))
