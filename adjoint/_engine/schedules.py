"""Visiting a loop's states from last to first, while keeping only a few of them.

A schedule says which states to keep as checkpoints, and recomputes the others from those. States
are pytrees of arrays. Every loop here has one body, so no program grows with the number of steps.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._tracing.loops import read, repeat, select
from .._tracing.varying import vary, varying_axes
from .._trees import PyTree

Step = Callable[[jax.Array, PyTree, PyTree], tuple[PyTree, PyTree]]
"""From a step's number, its input state and a carry, to its output state and the new carry."""
Advance = Callable[[jax.Array, PyTree], PyTree]
"""The same step with no carry, for recomputing a state."""
Visit = Callable[[jax.Array, PyTree, PyTree], PyTree]
"""From a step's number, its input state and a carry, to the new carry."""


class Schedule(abc.ABC):
    @abc.abstractmethod
    def forward(self, step: Step, y: PyTree, carry: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        """Take each step once. Returns the last state, the carry and the checkpoints."""

    @abc.abstractmethod
    def backward(self, advance: Advance, visit: Visit, kept: PyTree, carry: PyTree) -> PyTree:
        """Visit each step from the last to the first, given the checkpoints. Returns the carry."""


def schedule_for(length: int, slots: int) -> Schedule:
    """For a known number of steps, with room for `slots` states."""
    for levels in range(1, slots // 2 + 1):
        base = slots // levels
        if base**levels >= length:
            least = next(b for b in range(1, base + 1) if b**levels >= length)
            return Multilevel(length, least, levels)
    return Binomial(length, slots)


def with_row(rows: PyTree, index: jax.Array, row: PyTree) -> PyTree:
    """Replace one row of each array. Unlike `loops.write`, it has no batching rule of its own."""
    update = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x, new: update(x, new, index, 0), rows, row)


def _copies(y: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.broadcast(x, (count,)), y)


class _Stack(NamedTuple):
    states: PyTree
    positions: jax.Array
    """How many steps lie before each state."""
    top: jax.Array


@dataclasses.dataclass(frozen=True)
class Binomial(Schedule):
    """The schedule of Griewank and Walther's Revolve (ACM TOMS 26, 2000), which recomputes least.

    With `s` slots it reverses `(s + r)! / (s! r!)` steps, and recomputes none more than `r` times.
    Its loops have lengths that are worked out as it runs, so `count` may be traced. All samples of
    a `vmap` must then have the same count.
    """

    count: int | jax.Array
    slots: int

    def forward(self, step: Step, y: PyTree, carry: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        stack = _Stack(_copies(y, self.slots), jnp.zeros(self.slots + 1, np.int32), jnp.int32(0))
        return self._up_to(jnp.asarray(self.count, np.int32), step, y, carry, stack)

    def backward(self, advance: Advance, visit: Visit, kept: PyTree, carry: PyTree) -> PyTree:
        def back(done: jax.Array, held: PyTree) -> PyTree:
            (stack, carry), number = held, self.count - 1 - done
            y = read(stack.states, stack.top)
            y, _, stack = self._up_to(number, lambda i, y, _: (advance(i, y), None), y, None, stack)
            return stack, visit(number, y, carry)

        return repeat(0, self.count, back, (kept, carry), (kept, carry, self.count))[1]

    def _up_to(
        self, goal: jax.Array, step: Step, y: PyTree, carry: PyTree, stack: _Stack
    ) -> tuple[PyTree, PyTree, _Stack]:
        """From `y`, the state on top of the stack, to the state after `goal` steps. That one is
        returned, and the stack holds only earlier ones."""
        axes = varying_axes((goal, y, carry, stack))

        def leg(held: PyTree) -> PyTree:
            y, carry, (states, positions, top) = held
            start, states = read(positions, top), with_row(states, top, y)
            length = _first_leg(goal + 1 - start, self.slots - top)
            y, carry = repeat(0, length, lambda i, c: step(start + i, *c), (y, carry), held)
            stack = _Stack(states, with_row(positions, top + 1, start + length), top + 1)
            return vary((y, carry, stack), axes)

        y, carry, stack = jax.lax.while_loop(
            lambda held: read(held[2].positions, held[2].top) < goal,
            leg,
            vary((y, carry, stack), axes),
        )
        return y, carry, stack._replace(top=stack.top - 1)


def _first_leg(states: jax.Array, slots: jax.Array) -> jax.Array:
    """The steps from the first of some states to the next checkpoint among them."""
    count, room = states.astype(np.float32), slots.astype(np.float32)

    def one_more(held: PyTree) -> PyTree:
        repeats, _, previous, reach = held
        return repeats + 1, previous, reach, jnp.round(reach * (room + repeats + 1) / (repeats + 1))

    # What the slots can reverse with `repeats` recomputations, and with one and two fewer.
    zero = 0 * count * room
    repeats, earlier, _, reach = jax.lax.while_loop(
        lambda held: held[3] < count, one_more, (zero, zero, zero, zero + 1)
    )
    with_one_slot_fewer = jnp.round(reach * room / (room + repeats))
    length = jnp.maximum(earlier, count - with_one_slot_fewer).astype(np.int32)
    return jnp.where(slots == 1, states - 1, jnp.clip(length, 1, states - 1))


class _Task(NamedTuple):
    """Take the state in the slot `source` through step `number`, and put it in `target`."""

    source: jax.Array
    target: jax.Array
    number: jax.Array
    is_idle: jax.Array
    """If so, the state is only copied."""


@dataclasses.dataclass(frozen=True)
class Multilevel(Schedule):
    """Nested checkpoints, recomputed at an even pace, so that every loop has a known length.

    Level `l` keeps `base` states that lie `base**l` steps apart, and so cover one block of steps.
    While the visits go through that block, the level recomputes the block before it, one step for
    each visit, into the slots that the visits have freed. The top level is never recomputed. So
    each visit costs `levels - 1` steps, and a GPU never waits for a decision.

    Positions are counted so that the last block of each level is whole.
    """

    length: int
    base: int
    levels: int

    @property
    def _first_position(self) -> int:
        return self.base**self.levels - self.length

    @property
    def _spacings(self) -> jax.Array:
        return jnp.asarray(self.base ** np.arange(self.levels), np.int32)

    def _slot(self, level: jax.Array | int, checkpoint: jax.Array) -> jax.Array:
        """Neighbouring blocks fill the slots in opposite orders."""
        if self.levels == 1:
            return checkpoint
        block, place = jnp.divmod(checkpoint, self.base)
        return level * self.base + jnp.where(block % 2 == 0, place, self.base - 1 - place)

    def forward(self, step: Step, y: PyTree, carry: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        def keep_and_step(number: jax.Array, held: PyTree) -> PyTree:
            y, carry, states = held
            level = jnp.sum(self.length - number > self._spacings[1:], dtype=np.int32)
            # A state holds the slot of the next checkpoint, until that checkpoint replaces it.
            checkpoint = -(-(number + self._first_position) // read(self._spacings, level))
            return *step(number, y, carry), with_row(states, self._slot(level, checkpoint), y)

        start = y, carry, _copies(y, self.levels * self.base)
        return repeat(0, self.length, keep_and_step, start, start)

    def _task(self, done: jax.Array, level: jax.Array | int) -> _Task:
        """What a level recomputes after the visit that follows `done` others."""
        spacing = read(self._spacings, level)
        blocks_done, time = jnp.divmod(done, spacing * self.base)
        block = self.base ** (self.levels - 1) // spacing - 2 - blocks_done
        start, end = (jnp.clip(x, 0, (self.base - 1) * spacing) for x in (time - 1, time))
        source, target = (
            self._slot(level, block * self.base - -x // spacing) for x in (start, end)
        )
        number = block * self.base * spacing + start - self._first_position
        source = jnp.where(time == 0, self._slot(level + 1, block), source)
        return _Task(source, target, number.clip(0), (start == end) | (number < 0))

    def backward(self, advance: Advance, visit: Visit, kept: PyTree, carry: PyTree) -> PyTree:
        # Each round reads the next round's states, after its own writes. XLA would merge an
        # earlier read into a write, and then copy all the checkpoints to keep the two apart.
        highest = self.levels - 2

        def inputs(done: jax.Array, states: PyTree) -> PyTree:
            visited = read(states, self._slot(0, self.base**self.levels - 1 - done))
            return visited, read(states, self._task(done, highest).source) if highest >= 0 else None

        def recompute(done: jax.Array, level: jax.Array, held: PyTree) -> PyTree:
            (states, y), task = held, self._task(done, level)
            states = with_row(states, task.target, select(task.is_idle, y, advance(task.number, y)))
            return states, read(states, self._task(done, jnp.maximum(level - 1, 0)).source)

        def back(done: jax.Array, held: PyTree) -> PyTree:
            states, (visited, y), carry = held
            carry = visit(self.length - 1 - done, visited, carry)
            if highest >= 0:
                each = functools.partial(recompute, done)
                states, _ = repeat(highest, -1, each, (states, y), held, step=-1)
            return states, inputs(done + 1, states), carry

        start = kept, inputs(jnp.int32(0), kept), carry
        return repeat(0, self.length, back, start, start)[2]
