"""The compiled function behind every call: checks the input, and runs on a device or a mesh."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from adjoint._engine.sweep import Gradient
from adjoint._parallel import shard
from adjoint._tracing.varying import vary, varying_axes

from .._base.arrays import Array, is_traced, known_now
from .._base.checks import Fault, check_state_shape, norm_fault, poison, state_faults
from .._base.devices import Devices
from .._dispatch.backend import Backend, Load
from .._gates.gate import Gate
from .._gates.table import Takes
from .._measure.measurements import Measurement, Overlap, Probs, Result, State, Var, pauli_sum_of
from .._measure.padded import Terms
from .._state.register import Register
from .._state.sharded_register import ShardedRegister
from .gate_run import PaddedBlocks
from .open_circuit import is_open, prepare_open
from .pulse import Pulse
from .repeated import RepeatedGates
from .segments import run_program
from .steep_slopes import guard_steep, steepness_of

_Inputs = tuple[Gate | RepeatedGates, Sequence[Measurement], jax.Array | None, jax.Array | None]


@functools.partial(jax.jit, static_argnames=["qubits", "backend", "mesh", "gradient", "checked"])
def execute(
    qubits: int,
    program: Gate | RepeatedGates,
    measurements: Sequence[Measurement],
    initial_state: jax.Array | None,
    key: jax.Array | None,
    backend: Backend,
    mesh: Mesh | None,
    gradient: Gradient,
    checked: tuple[bool, ...],
    padded: PaddedBlocks | None,
) -> tuple[list[Result], list[Fault]]:
    """Each measurement's result, and the checks on traced input. If one fails, results are NaN.

    The caller answers for the measurements that are `checked`. With `padded`, the gates and the
    measurements come from `pad_call`, which has checked their shapes.
    """
    gates = program.example if isinstance(program, RepeatedGates) else program
    devices = None if mesh is None else Devices.of(mesh, qubits)
    dtype = padded.table.dtype if padded else precision_of(gates, initial_state)
    # A start that is given stays in memory, and steps and shards each take a copy of the state.
    copies = (initial_state is not None) + (gates is not program) + (mesh is not None)
    backend = dataclasses.replace(backend, mesh=mesh, measured=_vectors_for(measurements) + copies)
    if not padded:
        check_call(qubits, gates, measurements, initial_state, dtype, backend)

    # Inside a user's `shard_map`, this has JAX sum the shared inputs' cotangents after the sweep.
    inputs = program, measurements, initial_state, key
    inputs = vary(inputs, varying_axes(inputs))
    wires = tuple(range(qubits))
    if is_open(gates, measurements, initial_state):
        results, run_faults = _run_open(qubits, inputs, dtype, backend, gradient)
    elif devices is None or devices.count == 1:
        state_like = _state_like(qubits, dtype, inputs)
        results, run_faults = run_program(
            Register(wires, backend), state_like, *inputs, gradient=gradient, padded=padded
        )
    else:
        state_like = _state_like(qubits - devices.bits, dtype, inputs)
        results, run_faults = _on_mesh(
            ShardedRegister(wires, backend, devices), state_like, inputs, gradient
        )
    unchecked = [one for one, flag in zip(inputs[1], checked, strict=True) if not flag]
    faults = _faults(*jax.lax.stop_gradient((gates, unchecked, inputs[2]))) + run_faults
    return poison(results, faults), faults


def _state_like(qubits: int, dtype: np.dtype, inputs: _Inputs) -> jax.ShapeDtypeStruct:
    if axes := varying_axes(inputs):
        return jax.eval_shape(lambda: vary(jnp.zeros(2**qubits, dtype), axes))
    return jax.ShapeDtypeStruct((2**qubits,), dtype)


def _run_open(
    qubits: int, inputs: _Inputs, dtype: np.dtype, backend: Backend, gradient: Gradient
) -> tuple[list[Result], list[Fault]]:
    register, program, measurements, start, postselect = prepare_open(
        qubits, *inputs[:3], dtype, backend
    )
    results, faults = run_program(
        register,
        _state_like(len(register.wires), dtype, inputs),
        program,
        [*measurements, *steepness_of(measurements)],
        start,
        inputs[3],
        gradient=gradient,
        finish=() if postselect is None else (postselect,),
    )
    return guard_steep(program, measurements, results), faults


def _vectors_for(measurements: Sequence[Measurement]) -> int:
    """XLA works on all measurements at once, and each array of an observable makes a new vector.
    Expectations of Pauli sums share one, which is already counted if there is nothing else."""
    others = [one for one in measurements if not _is_pauli_expectation(one)]
    vectors = sum((1 + isinstance(one, Var)) * max(1, _arrays_in(one)) for one in others)
    sums = len(measurements) - len(others)
    return vectors + (sums > 0 and len(measurements) > 1)


def _is_pauli_expectation(one: Measurement) -> bool:
    return isinstance(one, Terms) or (one.shots is None and pauli_sum_of(one) is not None)


def _arrays_in(one: Measurement) -> int:
    return sum(jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in jax.tree.leaves(one))


def _on_mesh(
    register: ShardedRegister, state_like: jax.ShapeDtypeStruct, inputs: _Inputs, gradient: Gradient
) -> tuple[list[Result], list[Fault]]:
    program, measurements, _, _ = inputs
    devices, whole = register.devices, PartitionSpec()

    def stays_split(one: Measurement) -> bool:
        if isinstance(one, Probs) and one.shots is None:
            return register.leads_with_device_wires(one._measured(len(register.wires)))
        return isinstance(one, State)

    given = [devices.split if isinstance(one, Overlap) else whole for one in measurements]
    in_specs = whole, given, devices.split, whole
    split = (
        PartitionSpec(None, *devices.split) if isinstance(program, RepeatedGates) else devices.split
    )
    out_specs = [split if stays_split(one) else whole for one in measurements], whole
    run = functools.partial(run_program, register, state_like, gradient=gradient)
    return shard(run, devices.mesh, in_specs, out_specs)(*inputs)


def check_call(
    qubits: int,
    gates: Gate,
    measurements: Sequence[Measurement],
    initial_state: Array | None,
    dtype: np.dtype,
    backend: Backend,
) -> None:
    """All that can be told from shapes."""
    _check_leaves(gates)
    shards = 1 if backend.mesh is None else backend.mesh.size
    if not is_open(gates, measurements, initial_state):
        backend.check_fits(Load(qubits + 1 - shards.bit_length(), dtype), "This circuit")
    _check_start(qubits, gates, initial_state)
    for measurement in measurements:
        measurement._check(qubits)


def check_known_inputs(measurements: Sequence[Measurement], initial_state: Array | None) -> None:
    """Inside a traced function, input that is still known can raise, which beats NaN."""
    faults = []
    if initial_state is not None and not is_traced(initial_state):
        faults += state_faults("initial_state", initial_state)
    for one in measurements:
        if not any(map(is_traced, jax.tree.leaves(one))):
            with known_now():
                faults += one._faults()
    for fault in faults:
        fault.raise_if_known()


def _check_start(qubits: int, gates: Gate, initial_state: Array | None) -> None:
    if initial_state is None:
        return
    check_state_shape("initial_state", initial_state, qubits)
    if prepared := [op.type.name for op in gates._operations if op.type.prepares]:
        raise ValueError(
            f"The circuit starts with {prepared[0]}, and got initial_state too. Drop one."
        )


def _check_leaves(gates: Gate) -> None:
    """A circuit is a pytree, so its leaves may have been replaced since it was built."""
    expected = gates._operations.angle_count
    if gates._angles.size != expected:
        raise ValueError(
            f"The circuit holds {gates._angles.size} angles for gates that take {expected}. "
            "If it is a stack of circuits, use jax.vmap."
        )
    if gates._matrices.pieces and gates._matrices.size != gates._operations.matrix_size:
        raise ValueError(
            f"The circuit holds {gates._matrices.size} numbers for matrices and rates that take "
            f"{gates._operations.matrix_size}. If it is a stack of circuits, use jax.vmap."
        )
    if any(map(jnp.iscomplexobj, gates._angles.pieces)):
        raise TypeError("The circuit holds complex angles. Angles are real: take .real.")


def precision_of(gates: Gate, initial_state: Array | None) -> np.dtype:
    payloads = [p.parameters() if isinstance(p, Pulse) else p for p in gates._payloads]
    given = [
        *gates._angles.fixed,
        *gates._matrices.fixed,
        *jax.tree.leaves((payloads, initial_state)),
    ]
    inexact = (x for x in given if jnp.issubdtype(getattr(x, "dtype", x), jnp.inexact))
    return np.dtype(jnp.result_type(1j, *inexact))


def _faults(
    gates: Gate,
    measurements: Sequence[Measurement],
    initial_state: jax.Array | None,
) -> list[Fault]:
    faults = [fault for measurement in measurements for fault in measurement._faults()]
    if initial_state is not None:
        faults += state_faults("initial_state", initial_state)
    for _, state in gates._taking(Takes.STATE):
        faults.append(norm_fault("The state of StatePrep", state))
    return faults
