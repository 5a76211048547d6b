"""Gates that repeat with new numbers: a trajectory's steps, and rounds that hold a pulse."""

import itertools
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.combinators import Checkpointed, Scan
from adjoint._engine.segment import Segment
from adjoint._tracing.vmap_apart import vmap_apart
from adjoint._trees import PyTree

from .._base.arrays import is_traced
from .._base.checks import Fault
from .._gates.gate import Gate
from .._gates.parameters import Parameters
from .._gates.table import Takes

_MOST_PULSES_IN_A_ROUND = 16


class RepeatedGates(eqx.Module):
    """The two halves of one step's gates, as `Scan` takes them."""

    stacked: Gate
    shared: Gate
    length: int = eqx.field(static=True)

    @property
    def example(self) -> Gate:
        """With the shapes and dtypes of one step."""
        blank = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), self.stacked)
        return eqx.combine(blank, self.shared)

    def scan(
        self,
        build: Callable[[Gate, PyTree], tuple[Segment, list[Fault]]],
        xs: PyTree,
        checkpoints: int | None,
    ) -> tuple[Scan, list[Fault]]:
        """Of the segment that `build` makes from each step's gates and its slice of `xs`.

        Steps that save their input need a number of `checkpoints` to keep.
        """

        def one(given: PyTree) -> tuple[Segment, list[Fault]]:
            return build(eqx.combine(given[0], self.shared), given[1])

        stacked, shared = vmap_apart(one, (self.stacked, xs), self.length)
        faults = [
            in_steps(eqx.combine(own, common)) if jax.tree.leaves(own) else common
            for own, common in zip(stacked[1], shared[1], strict=True)
        ]
        loop = stacked[0], shared[0], self.length
        return Scan(*loop) if checkpoints is None else Checkpointed(*loop, checkpoints), faults


class _InSteps(Fault):
    each: Fault

    def raise_if_known(self) -> None:
        if is_traced(self.errors):
            return
        for step in np.nonzero(~(np.asarray(self.errors) <= self.limit))[0][:1]:
            try:
                jax.tree.map(lambda x, step=step: x[step], self.each).raise_if_known()
            except (ValueError, RuntimeError) as error:
                raise type(error)(f"In step {step}: {error}") from None


def in_steps(fault: Fault) -> Fault:
    """From a fault whose arrays lead with an axis of steps."""
    return _InSteps(fault.errors, fault.limit, fault.describe, fault)


def stretches(gates: Gate) -> Iterator[tuple[int, int, int]]:
    """The start, the length and the rounds of each pulse, and of each stretch that repeats and
    holds pulses. Those between them are plain gates."""
    pulses, forms = iter(gates._taking(Takes.PULSE)), list[object]()
    keys: list[object] = []
    for op in gates._operations:
        if op.type.takes is not Takes.PULSE:
            keys.append(op)
            continue
        leaves, structure = jax.tree.flatten(next(pulses)[1])
        if (form := (op, structure, list(map(jax.typeof, leaves)))) not in forms:
            forms.append(form)
        keys.append(forms.index(form))
    places, done = [i for i, key in enumerate(keys) if isinstance(key, int)], 0
    # One array holds a round's matrices, and each must keep the tolerance of its own precision.
    can_stack = len({jnp.finfo(x.dtype).bits for x in jax.tree.leaves(gates._matrices)}) < 2
    for number, place in enumerate(places):
        if place >= done:
            later = places[number + 1 :][: _MOST_PULSES_IN_A_ROUND * can_stack]
            options = [_repetition(keys, done, place, other - place) for other in later]
            best = max([(place, 1, 1), *options], key=lambda o: (o[2] > 1) * o[1] * (o[2] - 1))
            done = best[0] + best[1] * best[2]
            yield best


def _repetition(keys: list[object], least: int, place: int, period: int) -> tuple[int, int, int]:
    def matches(places: range) -> int:
        return sum(1 for _ in itertools.takewhile(lambda i: keys[i] == keys[i + period], places))

    end = place + period + matches(range(place, len(keys) - period))
    first = place - matches(range(place - 1, max(least, place - period + 1) - 1, -1))
    rounds = (end - first) // period
    return min(place, end - rounds * period), period, rounds


def as_repeated(gates: Gate, start: int, period: int, rounds: int) -> RepeatedGates:
    before, own = gates._operations[:start], gates._operations[start : start + period]

    def rows(numbers: Parameters, count: Callable[..., int]) -> Parameters:
        first, each = sum(map(count, before)), sum(map(count, own))
        flat = numbers.flat()[first : first + rounds * each]
        return Parameters([flat.reshape(rounds, each)] if each else [])

    first, each = (sum(op.type.has_payload for op in ops) for ops in (before, own))
    payloads = [
        jax.tree.map(lambda *x: jnp.stack(x), *gates._payloads[first + k :: each][:rounds])
        for k in range(each)
    ]
    angles = rows(gates._angles, lambda op: len(op.type.angles))
    stacked = Gate(own, angles, rows(gates._matrices, lambda op: op.matrix_size), payloads)
    return RepeatedGates(stacked, jax.tree.map(lambda _: None, stacked), rounds)
