"""A run of gates and channels on a density matrix, as a segment of the engine.

A weak channel is undone like a gate, by its inverse, which magnifies the state's rounding errors by
a known factor. The logarithm of that factor is its *loss*. A *stretch* is as many steps as can be
undone before their losses add up to a limit. The engine's checkpoints supply the state between two
stretches, and that before a channel which is too strong to invert.

The rates may be traced, so the stretches are found as the program runs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.schedules import Binomial
from adjoint._engine.segment import Segment, Wanted
from adjoint._tracing.loops import most_of_any_sample, read, repeat, select
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree, fill_zeros, pull_back

from .._base.memory import available_bytes, check_density_fits
from .._dispatch.choices import Choices, Chosen
from .._dispatch.gates import apply_gates, undo_gates
from .._dispatch.primitive import one_row
from .._gates.channel_table import with_infinities
from .._kernel.interface import GateSpec
from .._plan.steps import Numbers, Rows, Steps
from .._state.mixed_register import MixedRegister
from .postselection import chance_fault, least_chance

_MOST_LOSS = {np.dtype(np.complex128): math.log(1e5), np.dtype(np.complex64): math.log(30)}
"""A gradient then keeps some 11 digits in double precision, and 5 in single."""
_MOST_SLOTS = 16
_FREE_BYTES = 256 << 10
_WORKING_STATES = 4


def slots_for(steps: int, register: MixedRegister, dtype: np.dtype, likely: int = 0) -> int:
    """The checkpoints to keep for a loop of at most `steps`, which is `likely` to need fewer.

    Each costs the time to clear its memory, used or not. Small states are all kept.
    """
    size = dtype.itemsize << len(register.wires)
    wanted = max(min((likely or steps).bit_length() + 2, _MOST_SLOTS), _FREE_BYTES // size)
    return max(1, min(steps, wanted, available_bytes() // size - _WORKING_STATES))


class _Point(NamedTuple):
    """Between two stretches."""

    state: jax.Array
    """As one row, which the kernels take. XLA would copy a loop's state to change its rank."""
    place: jax.Array
    """The short steps that have been taken."""
    chance: jax.Array
    """What the state was divided by, if the last stretch began with a postselection."""


class NoisyRun(Segment):
    """Takes a flat density matrix, or `None` for |0...0>. It saves its input and its output.

    If it postselects, it observes the check on those outcomes' chances, and its output is right but
    for a factor, which a `Postselect` must remove.
    """

    numbers: Numbers
    """Each array is padded, so that every step can read `steps.widths` of it."""
    losses: jax.Array
    """For each long step, and then each short one."""
    steps: Steps = eqx.field(static=True)
    register: MixedRegister = eqx.field(static=True)

    @property
    def _dtype(self) -> np.dtype:
        return self.numbers.given.dtype

    @property
    def _slots(self) -> int:
        most = len(self.steps.channels) + 1
        return slots_for(most, self.register, self._dtype, self.steps.long_count)

    def _chosen(self, structure: jax.Array, trained: bytes | None = None) -> Chosen:
        blocks = self.steps.structures + (() if trained is None else self.steps.restored)
        runs = (
            GateSpec(own, self._dtype, self.steps.from_zero and k == 0, trained or b"", True)
            for k, own in enumerate(blocks)
        )
        return Chosen(Choices(tuple(runs)), structure)

    def _windows(self, arrays: PyTree, row: Rows) -> Numbers:
        """Each array's part for one step. An array may be `None`."""
        return jax.tree.map(
            lambda x, first, width: jax.lax.dynamic_slice_in_dim(x, first, width),
            *(_like(arrays, own) for own in (arrays, row.firsts, self.steps.widths)),
        )

    def _step(self, number: jax.Array, point: _Point, chances: PyTree) -> tuple[_Point, PyTree]:
        row = read(self.steps.rows, number)
        entries = self.steps.entries(row.structure, self._windows(self.numbers, row))
        given = self.register.backend, self.steps.qubits, self._chosen(row.structure)
        state = apply_gates(*given, entries, point.state.ravel())
        if not self.steps.postselections:
            return _Point(one_row(state), row.end, point.chance), chances
        # Without this, many postselections in a row would underflow.
        trace = jax.lax.stop_gradient(self.register.mean(state, state).real)
        selects = row.postselection >= 0
        chance = jnp.where(selects, jnp.maximum(trace, least_chance(self._dtype, True)), 1)
        if chances is not None:
            own = chances.at[row.postselection]
            chances = own.set(trace, mode="drop", wrap_negative_indices=False)
        return _Point(one_row(state * (1 / chance)), row.end, point.chance * chance), chances

    def _start(self, y: jax.Array | None) -> tuple[_Point, jax.Array]:
        state = self.register.prepare(jnp.ones(1, self._dtype), ()) if y is None else y
        one = jnp.ones((), state.real.dtype)
        start = (
            _Point(one_row(state), jnp.int32(0), one),
            one.repeat(len(self.steps.postselections)),
        )
        return vary(start, varying_axes((self, y)))

    def _observed(self, chances: jax.Array) -> PyTree:
        gates = self.steps.postselections
        return chance_fault(chances, gates, True) if gates else None

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        start, count = self._start(y), self.steps.long_count
        point, chances = repeat(0, count, lambda n, held: self._step(n, *held), start, start)
        return point.state.ravel(), self._observed(chances)

    def _step_over(self, losses: jax.Array, short: jax.Array) -> jax.Array:
        """The number of the step that covers a short one: the long one, if that can be undone."""
        long = read(self.steps.long_step_of, short)
        is_weak = read(losses, long) <= _MOST_LOSS[self._dtype]
        return jnp.where(is_weak, long, self.steps.long_count + short)

    def _along_stretch(
        self, losses: jax.Array, place: jax.Array, take: Callable[..., PyTree], carry: PyTree
    ) -> tuple[jax.Array, PyTree]:
        """Where the stretch from `place` ends, and `take(number, carry)` for each of its steps."""
        rows, axes = self.steps.rows, varying_axes((losses, place, carry))

        def fits(held: PyTree) -> jax.Array:
            end, total, _ = held
            loss = read(losses, self._step_over(losses, end))
            has_room = (end < self.steps.short_count) & (total + loss <= _MOST_LOSS[self._dtype])
            return (end == place) | has_room

        def take_one(held: PyTree) -> PyTree:
            end, total, carry = held
            row = read(rows, number := self._step_over(losses, end))
            is_restored = (end == place) & (row.restored != row.structure)
            total += jnp.where(is_restored, 0, read(losses, number))
            return vary((row.end, total, take(number, carry)), axes)

        end, _, carry = jax.lax.while_loop(
            fits, take_one, vary((place, np.float32(0), carry), axes)
        )
        return end, carry

    def _stretch(self, losses: jax.Array, point: _Point, chances: PyTree) -> tuple[_Point, PyTree]:
        start = point._replace(chance=jnp.ones_like(point.chance)), chances
        return self._along_stretch(losses, point.place, lambda n, c: self._step(n, *c), start)[1]

    def _count_stretches(self, losses: jax.Array) -> jax.Array:
        def count_one(held: PyTree) -> PyTree:
            return self._along_stretch(losses, held[0], lambda _, none: none, None)[0], held[1] + 1

        start = vary((jnp.int32(0), jnp.int32(0)), varying_axes(losses))
        return jax.lax.while_loop(lambda c: c[0] < self.steps.short_count, count_one, start)[1]

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        sizes = self.register.qubits, self.register.spare_wires, self._dtype
        check_density_fits(*sizes, self._slots + _WORKING_STATES, "The gradient of this circuit")
        count = self._count_stretches(losses := most_of_any_sample(self.losses))
        end, chances, kept = Binomial(count, self._slots).forward(
            lambda _, point, chances: self._stretch(losses, point, chances), *self._start(y)
        )
        return end.state.ravel(), self._observed(chances), (losses, (count, end, kept))

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        """It does not start from `y_out`, since it would magnify the error of a pulse's solve."""
        flags, losses = wanted.parameters.numbers, most_of_any_sample(saved[0])
        # A `vmap` that returned a pullback has made copies of what its samples shared.
        count, end, kept = jax.tree.map(
            lambda x: most_of_any_sample(x) if x.dtype == np.int32 else x, saved[1]
        )
        zeros = fill_zeros(eqx.filter(self.numbers, flags), None)
        start, y_bar, bars = Binomial(count, self._slots).backward(
            lambda _, point: self._stretch(losses, point, None)[0],
            lambda _, point, after: self._undo_stretch(losses, flags, point, after),
            kept,
            (end, one_row(fill_zeros(y_out, y_out_bar)), zeros),
        )
        if flags.rates:
            bars = bars._replace(rates=with_infinities(bars.rates, self.numbers.rates))
        nothing: PyTree = None
        self_bar = dataclasses.replace(self, numbers=bars, losses=nothing)
        if self.steps.from_zero:
            return None, None, self_bar
        return start.state.ravel(), y_bar.ravel(), self_bar

    def _undo_stretch(
        self, losses: jax.Array, flags: Numbers, start: _Point, after: PyTree
    ) -> PyTree:
        """From the point, costate and numbers' cotangents after a stretch, to those before it."""
        axes = varying_axes((start, after))

        def undo_one(held: PyTree) -> PyTree:
            (state, place, chance), costate, bars = held
            row = read(self.steps.rows, self._step_over(losses, place - 1))
            is_restored = (row.start == start.place) & (row.restored != row.structure)
            if self.steps.postselections:
                costate *= jnp.where(is_restored, 1 / chance, 1)
            build = functools.partial(self.steps.entries, row.structure)
            own = self._windows(self.numbers, row)
            chosen = self._chosen(jnp.where(is_restored, row.restored, row.structure), bytes(flags))
            vectors = select(is_restored, start.state, state).ravel(), costate.ravel()
            state, costate, entries_bar = undo_gates(
                self.register.backend, chosen, True, build(own), *vectors
            )
            (own_bar,) = pull_back(build, (own,), (flags,), entries_bar)
            bars = jax.tree.map(
                functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0),
                bars,
                jax.tree.map(jnp.add, self._windows(bars, row), own_bar),
                _like(bars, row.firsts),
            )
            state, costate = one_row(state), one_row(costate)
            return vary((_Point(state, row.start, chance), costate, bars), axes)

        _, costate, bars = jax.lax.while_loop(
            lambda held: held[0].place > start.place, undo_one, vary(after, axes)
        )
        return start, costate, bars


def _like(arrays: Numbers, values: PyTree) -> Numbers:
    """The three values, with `None` wherever `arrays` has it."""
    return Numbers._make(
        None if x is None else value for x, value in zip(arrays, values, strict=True)
    )
