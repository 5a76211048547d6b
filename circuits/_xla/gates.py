"""Gates that are known while the program is compiled: a scan over each run of stages."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.combinators import Chain, Scan
from adjoint._engine.segment import Segment
from adjoint._tracing.varying import vary, varying_axes

from .._base.arrays import add_up
from .._base.indexing import gather, index_dtype, leading
from .matrices import Filling, Templates, numbers_per_stage
from .segments import Reorder, Stages, Wake, go_back, source_places
from .stages import LARGE_FROM_QUBITS, Order, Plan, StageRun


def _in_groups(table: np.ndarray, most: int, spare: np.ndarray | int = 0) -> np.ndarray:
    """Its rows in equal groups of at most `most`, with as few `spare` rows as may be."""
    most = max(1, min(most, len(table)))
    size = min(range(most, most // 2, -1), key=lambda size: -len(table) % size)
    padding = np.full((-len(table) % size, *table.shape[1:]), spare, table.dtype)
    return np.concatenate([table, padding]).reshape(-1, size, *table.shape[1:])


def _scan_of(
    plan: Plan, run: StageRun, before: Order, entries: jax.Array, skip: int, trained: bytes | None
) -> tuple[Scan, np.ndarray]:
    """A run's stages, and where the entries that they hold lie among all the entries."""
    # While some wires sleep, the memory that the state will take later is free for matrices.
    usual, unused = plan.sizes.built_at_once, 2**plan.qubits - 2 ** len(before)
    most = min(max(usual, unused // 4), 3 * usual) // numbers_per_stage(run.templates, run.filling)

    def grouped(table: np.ndarray | jax.Array, spare: np.ndarray | int = 0) -> np.ndarray:
        return _in_groups(np.asarray(table)[skip:], most, spare)

    def sources(pairs: list[tuple[Order, Order]]) -> np.ndarray:
        return grouped(
            np.stack([source_places(*pair) for pair in pairs]), source_places(before, before)
        )

    pairs = list(itertools.pairwise([before, *run.orders]))
    positions = grouped(run.entry_positions, -1)
    own = np.array(run.stages_trained(trained or b""))
    branch = trained is not None and plan.sizes.branches and not own[skip:].all()
    filling, there, back, control, flags = jax.tree.map(
        jnp.asarray,
        (
            Filling(*map(grouped, run.filling)),
            sources(pairs),
            sources([pair[::-1] for pair in pairs]),
            grouped(run.controls.astype(index_dtype(len(before))))
            if run.controls[skip:].any()
            else None,
            grouped(own) if branch else None,
        ),
    )
    held = gather(entries.T, np.maximum(positions, 0).astype(np.int32))
    stacked = held, filling, there, back, control, flags
    stages = Stages(
        *stacked,
        run.templates,
        run.shape,
        plan.layout,
        plan.undo,
        rebuilds=plan.qubits >= LARGE_FROM_QUBITS and 2**plan.qubits > usual,
    )
    shared, rows = eqx.partition(stages, _is_templates, is_leaf=_is_templates)
    return Scan(rows, shared, len(held)), positions


def _is_templates(node: object) -> bool:
    return isinstance(node, Templates)


def _program(
    plan: Plan, entries: jax.Array, skip: int = 0, trained: bytes | None = None
) -> tuple[Chain, list[np.ndarray]]:
    """All but the first `skip` stages, from the order that those leave to the usual one.

    Also where the entries that each of its scans holds lie among all the entries.
    """
    segments: list[Segment] = []
    positions = []
    usual = tuple(leading((), plan.qubits))
    order: Order = () if plan.from_zero else usual

    def wake(new: Order) -> Order:
        asleep = tuple(bit for bit in new if bit not in order)
        if asleep and not skip:
            segments.append(Wake(len(asleep), plan.layout.amplitudes))
        return asleep + order if order else new

    for run in plan.runs:
        before = wake(run.orders[0])
        if skip < len(run.orders):
            scan, held = _scan_of(plan, run, before, entries, skip, trained)
            segments.append(scan)
            positions.append(held)
        order, skip = run.orders[-1], max(0, skip - len(run.orders))
    order = wake(usual)
    there, back = jnp.asarray(source_places(order, usual)), jnp.asarray(source_places(usual, order))
    return Chain((*segments, Reorder(there, back, plan.layout))), positions


def forward(plan: Plan, entries: jax.Array, state: jax.Array | None) -> jax.Array:
    """The state after the blocks. A plan that starts from zero takes `None`."""
    start = jnp.ones((len(entries), 1), entries.dtype) if state is None else state
    start = plan.layout.arrange(vary(start, varying_axes(entries)))
    state = plan.layout.arrange(_program(plan, entries)[0].run(start)[0])
    # Otherwise XLA repeats the last gather for each measurement, and holds a state for each.
    return jax.lax.optimization_barrier(state)


def backward(
    plan: Plan,
    trained: bytes,
    to_start: bool,
    entries: jax.Array,
    state: jax.Array,
    costate: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The state and costate before the blocks, if asked `to_start`, and the entries' cotangent."""
    stage_trained = [flag for run in plan.runs for flag in run.stages_trained(trained)]
    skip = 0 if to_start else [*stage_trained, True].index(True)
    entries = jnp.broadcast_to(entries, (len(state), entries.shape[1]))
    program, positions = _program(plan, entries, skip, trained)
    arrange = plan.layout.arrange
    *before, program_bar = go_back(program, any(stage_trained), arrange(state), arrange(costate))
    state, costate = map(arrange, before) if to_start else (state, costate)
    if not any(stage_trained):
        return state, costate, jnp.zeros_like(entries)

    wanted = np.zeros(entries.shape[1], bool)
    for block in (block for run in plan.runs for own in run.blocks for block in own):
        if block.is_trained(trained):
            wanted[block.first_entry : block.first_entry + block.entry_count] = True
    places = np.concatenate([held.ravel() for held in positions])
    bars = jnp.concatenate([bar.reshape(-1, len(state)) for bar in jax.tree.leaves(program_bar)])
    return state, costate, add_up(bars, np.where(wanted[places], places, -1), len(wanted)).T
