"""From a circuit's numbers to a `NoisyRun`: what its steps read, and what undoing each loses."""

from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import take
from .._base.checks import Fault, tolerance
from .._base.indexing import HIGHEST
from .._gates.channel_table import mixing_of
from .._gates.channels import alike_channels, channel_faults
from .._gates.gate import Gate, Operation, Operations
from .._gates.table import GATES, GateType, Takes
from .._plan.blocks import blocks_of
from .._plan.steps import Numbers, Steps, given_size, steps_of
from .._state.mixed_register import MixedRegister
from .noisy_run import NoisyRun

_NO_GATE = Operation(GATES["Identity"], ())


def noisy_run(
    register: MixedRegister,
    gates: Gate,
    operations: Sequence[Operation],
    firsts: tuple[int, int, int],
    dtype: np.dtype,
    from_zero: bool,
) -> tuple[NoisyRun, list[Fault]]:
    """For some of the gates' operations, and the checks on their rates and matrices.

    `firsts` says where they start among the operations, the angles and the matrices' numbers.
    """
    first_gate, sizes = firsts[0], _matrix_sizes(operations)
    angles = gates._angles.flat(jnp.finfo(dtype).dtype)[firsts[1] :]
    angles = angles[: sum(len(op.type.angles) for op in operations)]
    matrices = gates._matrices.flat(dtype)[firsts[2] : firsts[2] + sizes.sum()]
    limit = tolerance(dtype, *gates._angles.pieces, *gates._matrices.pieces)

    has_rates = np.array([op.type.takes is Takes.RATES for op in operations], bool)
    rates = take(matrices.real, np.flatnonzero(np.repeat(has_rates, sizes)))
    given, faults = _unitary_entries(
        register.qubits, operations, first_gate, angles, matrices, limit
    )
    stacks = _superoperators(operations, matrices)
    faults += channel_faults(operations, first_gate, jax.lax.stop_gradient(matrices), limit)

    steps = steps_of(
        register.qubits, register.spare_wires, Operations(operations), first_gate, from_zero
    )
    numbers = angles, rates, _in_order(operations, given + stacks, matrices[:0])
    padded = (jnp.pad(x, (0, width)) for x, width in zip(numbers, steps.widths, strict=True))
    return NoisyRun(Numbers(*padded), _losses(steps, rates, stacks), steps, register), faults


def _matrix_sizes(operations: Sequence[Operation]) -> np.ndarray:
    return np.array([op.matrix_size for op in operations], int)


def _in_order(
    operations: Sequence[Operation], groups: list[tuple[list[int], jax.Array]], empty: jax.Array
) -> jax.Array:
    """Each group has the indices of some operations, and their given entries end to end."""
    indices = [index for own, _ in groups for index in own]
    owners = np.repeat(indices, np.array([given_size(operations[index]) for index in indices], int))
    joined = jnp.concatenate([empty, *(entries.ravel() for _, entries in groups)])
    return take(joined, np.argsort(owners, kind="stable"))


def _unitary_entries(
    qubits: int,
    operations: Sequence[Operation],
    first_gate: int,
    angles: jax.Array,
    matrices: jax.Array,
    limit: float,
) -> tuple[list[tuple[list[int], jax.Array]], list[Fault]]:
    """The entries of the gates whose matrices the user gave, and the checks on them."""
    is_given = np.array([op.is_unitary and given_size(op) > 0 for op in operations], bool)
    if not is_given.any():
        return [], []
    own = [op if flag else _NO_GATE for op, flag in zip(operations, is_given, strict=True)]
    blocks = blocks_of(qubits, Operations(own), first_gate)
    counts = np.array([len(op.type.angles) for op in operations]), _matrix_sizes(operations)
    angles, matrices = [
        take(numbers, np.flatnonzero(np.repeat(is_given, count)))
        for numbers, count in zip((angles, matrices), counts, strict=True)
    ]
    places = [block.first_entry + np.arange(block.entry_count) for block in blocks.blocks]
    entries = take(blocks.entries(angles, matrices), np.concatenate(places))
    faults = blocks.unitarity_faults(*jax.lax.stop_gradient((angles, matrices)), limit)
    return [(np.flatnonzero(is_given).tolist(), entries)], faults


def _superoperators(
    operations: Sequence[Operation], matrices: jax.Array
) -> list[tuple[list[int], jax.Array]]:
    """For each size of `QubitChannel`, their indices and the stack of their matrices."""
    found = []
    for op, indices, positions in alike_channels(operations):
        if op.type.takes is Takes.KRAUS:
            side = 2 ** len(op.wires)
            kraus = take(matrices, positions).reshape(len(indices), -1, side, side)
            stack = jnp.einsum("nkac,nkbd->nabcd", kraus, kraus.conj(), precision=HIGHEST)
            found.append((indices, stack.reshape(len(indices), side**2, side**2)))
    return found


def _least_of_mixing(row: GateType, rates: jax.Array) -> jax.Array:
    """The least singular value of each channel, whose matrix is two 2x2 matrices."""
    up, down, keep, swap = mixing_of(row, rates)
    populations = jnp.hypot(2 - up - down, down - up) - jnp.hypot(down - up, up + down)
    return jnp.minimum(abs(populations) / 2, abs(abs(keep) - abs(swap)))


def _least_of_matrices(stack: jax.Array) -> jax.Array:
    """A lower bound on each one's singular values, from Gershgorin's circles of `S† S`."""
    gram = abs(jnp.matmul(stack.conj().mT, stack, precision=HIGHEST))
    bound = 2 * jnp.diagonal(gram, axis1=1, axis2=2) - gram.sum(axis=2)
    return jnp.sqrt(jnp.maximum(bound.min(axis=1), 0))


def _losses(
    steps: Steps, rates: jax.Array, stacks: Sequence[tuple[list[int], jax.Array]]
) -> jax.Array:
    """For each long step and then each short one. A channel that is never inverted loses all."""
    firsts, rates = steps.rows.firsts[steps.long_count :, 1], jax.lax.stop_gradient(rates)
    by_type: dict[GateType, list[int]] = defaultdict(list)
    for step, op in steps.channels.values():
        if op.type.takes is Takes.RATES:
            by_type[op.type].append(step)
    found = [
        (own, _least_of_mixing(row, take(rates, np.add.outer(firsts[own], range(len(row.rates))))))
        for row, own in by_type.items()
    ]
    for indices, stack in stacks:
        if not steps.never_inverted[(own := [steps.channels[k][0] for k in indices])[0]]:
            found.append((own, _least_of_matrices(jax.lax.stop_gradient(stack))))
    short = jnp.where(steps.never_inverted, np.float32(np.inf), 0)
    for own, least in found:
        loss = jnp.maximum(-jnp.log(least), 0).astype(np.float32)
        short = short.at[np.array(own, np.int32)].set(loss, unique_indices=True)
    long = jax.ops.segment_sum(short, steps.long_step_of, steps.long_count, indices_are_sorted=True)
    return jnp.concatenate([long, short])
