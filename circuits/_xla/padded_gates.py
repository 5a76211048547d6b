"""Gates as data, so that circuits of about the same size share one compiled program.

All stages have one shape, and their tables are padded to a few lengths. The loop reads its own
length from the plan, so padding costs at most one group of stages that do nothing.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import repeat
from adjoint._trees import PyTree

from .._base.arrays import Array, room_for
from .._base.indexing import gather, leading
from .._kernel.interface import GateSpec, PaddedPlan
from .._plan.blocks import Undo
from .layouts import SAMPLES_FIRST, Shape
from .matrices import Filling, Templates, numbers_per_stage
from .segments import Reorder, Stages, Wake, go_back, source_places
from .stages import LARGE_FROM_QUBITS, StageRun, plan_one_run
from .tuning import Sizes

_MOST_IN_A_GROUP = 8
_FEWEST_SLOTS = 16
"""For a block's entries. A dense matrix on two wires then needs no program of its own."""
_USUAL_TEMPLATES = 1024
"""Long circuits repeat their templates, and few need more than these."""


class _Rows(NamedTuple):
    """Each table has a row for each stage. The first two have a column for each block."""

    templates: Array
    first_entries: Array
    there: Array
    back: Array
    control: Array | None


class _Tables(NamedTuple):
    rows: _Rows
    templates: Templates
    slots: Array
    """For each trained entry, its place in a table by stage, block and entry. Others hold -1."""
    used: Array
    """The stages in use."""
    first_trained: Array
    last_there: Array
    last_back: Array
    """From the last stage's order of bits to the usual one, and back."""


class _Room(NamedTuple):
    """The lengths that a plan's tables are padded to."""

    entries: int
    rows: int
    templates: int
    slots: int
    masked: bool


def plan(gates: GateSpec, room: int, sizes: Sizes) -> PaddedPlan | None:
    if (found := plan_one_run(gates.blocks, gates.from_zero, sizes)) is None:
        return None
    run, (sources, uses) = found[0], found[0].templates
    lengths = _Room(
        room,
        room_for(len(run.orders), max(room // 4, _MOST_IN_A_GROUP)),
        room_for(len(sources), min(room // 4, _USUAL_TEMPLATES)),
        room_for(uses.shape[1], _FEWEST_SLOTS),
        # A mask costs a pass over the state. On a small one that is less than a second program.
        bool(run.controls.any()) or gates.blocks.qubits < LARGE_FROM_QUBITS,
    )
    return _padded(gates, *found, lengths)


def plan_alike(runs: Sequence[GateSpec], sizes: Sizes) -> list[PaddedPlan | None]:
    """Plans of one shape, with no more padding than that takes."""
    found = [plan_one_run(gates.blocks, False, sizes) for gates in runs]
    planned = [one[0] for one in found if one]
    lengths = _Room(
        runs[0].blocks.entry_count,
        room_for(max((len(run.orders) for run in planned), default=1), 1),
        max((len(run.templates.sources) for run in planned), default=1),
        max([1, *(run.templates.uses.shape[1] for run in planned)]),
        any(run.controls.any() for run in planned),
    )
    return [one and _padded(gates, *one, lengths) for gates, one in zip(runs, found, strict=True)]


def _padded(gates: GateSpec, run: StageRun, depth: int, room: _Room) -> PaddedPlan:
    usual, slots = tuple(leading((), gates.blocks.qubits)), np.full(room.entries, -1, np.int32)
    for row, own in enumerate(run.blocks):
        for place, block in enumerate(own, row * depth):
            if block.is_trained(gates.trained):
                entries = np.arange(block.entry_count)
                slots[block.first_entry + entries] = place * room.slots + entries
    tables = _Tables(
        _rows(run, room, depth),
        _templates(run, room),
        slots,
        np.array(len(run.orders), np.int32),
        np.array([*run.stages_trained(gates.trained), True].index(True), np.int32),
        source_places(run.orders[-1], usual),
        source_places(usual, run.orders[-1]),
    )
    return PaddedPlan(tables, (run.shape, gates.blocks.undo))


def _within(table: Array, shape: tuple[int, ...], spare: np.ndarray | int) -> np.ndarray:
    whole = np.full(shape, spare, table.dtype)
    whole[tuple(map(slice, table.shape))] = table
    return whole


def _rows(run: StageRun, room: _Room, depth: int) -> _Rows:
    qubits, rows = len(run.orders[0]), room.rows
    usual, firsts = tuple(leading((), qubits)), np.zeros((rows, depth), np.int32)
    for row, own in enumerate(run.blocks):
        firsts[row, : len(own)] = [block.first_entry for block in own]
    there = np.stack([source_places(*pair) for pair in itertools.pairwise([usual, *run.orders])])
    there = _within(there, (rows, qubits), source_places(usual, usual))
    return _Rows(
        _within(run.filling.templates, (rows, depth), 0),
        firsts,
        there,
        (qubits - 1 - np.argsort(there)[:, ::-1]).astype(there.dtype),
        _within(run.controls.astype(there.dtype), (rows, 2), 0) if room.masked else None,
    )


def _templates(run: StageRun, room: _Room) -> Templates:
    (sources, uses), side = run.templates, run.shape[2]
    return Templates(
        _within(sources.astype(np.int16), (room.templates, *sources.shape[1:]), 0),
        _within(uses.astype(np.int16), (room.templates, room.slots, side), -1),
    )


class _Groups:
    """The stages, in groups whose matrices are built at once."""

    def __init__(self, plan: PaddedPlan, sizes: Sizes, entries: jax.Array) -> None:
        self.tables: _Tables = plan.arrays
        self.shape, self.undo = cast(tuple[Shape, Undo], plan.static)
        self.entries = entries.T
        depth, self.slots = self.tables.rows.templates.shape[1], self.tables.templates.uses.shape[1]
        slots = np.arange(depth * self.slots, dtype=np.int32)[None]
        self.filling = Filling(self.tables.rows.templates, slots[:, :: self.slots], slots)
        fit = sizes.built_at_once // numbers_per_stage(self.tables.templates, self.filling)
        most = min(fit, _MOST_IN_A_GROUP, len(self.tables.rows.templates))
        self.size = 1 << max(1, most).bit_length() - 1
        self.count = (self.tables.used + self.size - 1) // self.size
        self.last = Reorder(self.tables.last_there, self.tables.last_back, SAMPLES_FIRST)

    def __getitem__(self, group: jax.Array) -> Stages:
        rows = jax.tree.map(
            lambda table: jax.lax.dynamic_slice_in_dim(table, group * self.size, self.size),
            self.tables.rows,
        )
        slots, room = np.arange(self.slots, dtype=np.int32)[None, None], len(self.entries)
        positions = rows.first_entries[..., None] + slots
        return Stages(
            gather(self.entries, jnp.minimum(positions, room - 1).reshape(self.size, -1)),
            Filling(rows.templates, *(np.repeat(x, self.size, 0) for x in self.filling[1:])),
            rows.there,
            rows.back,
            rows.control,
            None,
            self.tables.templates,
            self.shape,
            SAMPLES_FIRST,
            self.undo,
        )


def qubits_in(plan: PaddedPlan) -> int:
    return len(plan.arrays.last_there)


def forward(
    plan: PaddedPlan, sizes: Sizes, entries: jax.Array, state: jax.Array | None
) -> jax.Array:
    """The state after the gates. `None` stands for |0...0>."""
    if state is None:
        state, _ = Wake(qubits_in(plan), 1).run(jnp.ones((len(entries), 1), entries.dtype))
    groups = _Groups(plan, sizes, entries)
    state = repeat(0, groups.count, lambda g, y: groups[g].run(y)[0], state, (state, entries))
    # Otherwise XLA repeats the last gather for each measurement, and holds a state for each.
    return jax.lax.optimization_barrier(groups.last.run(state)[0])


def backward(
    plan: PaddedPlan,
    sizes: Sizes,
    to_start: bool,
    entries: jax.Array,
    state: jax.Array,
    costate: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The state and costate before the gates, if asked `to_start`, and the entries' cotangent."""
    entries = jnp.broadcast_to(entries, (len(state), entries.shape[1]))
    groups = _Groups(plan, sizes, entries)

    def undo(done: jax.Array, carry: PyTree) -> PyTree:
        group = groups.count - 1 - done
        y, y_bar, stages_bar = go_back(groups[group], True, *carry[:2])
        # A gather, since a GPU would scatter complex128 one number at a time.
        found = stages_bar.entries.reshape(-1, len(state))
        places = groups.tables.slots - group * len(found)
        inside = jnp.clip(places, 0, len(found) - 1)
        return y, y_bar, jnp.where((places == inside)[:, None], gather(found, inside), carry[2])

    first = 0 if to_start else groups.tables.first_trained // groups.size
    start = *go_back(groups.last, False, state, costate)[:2], jnp.zeros_like(groups.entries)
    state, costate, bars = repeat(0, groups.count - first, undo, start, start)
    return state, costate, bars.T
