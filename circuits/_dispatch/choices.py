"""Runs one of several runs of gates, chosen by a number that is known only at run time.

The plans are stacked into tables, and the kernel gets a row of those. So a loop can take a
different step in each round, in a program that does not grow with the number of steps.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np

from adjoint._tracing.loops import read

from .._base.arrays import Array
from .._kernel.interface import Arrays, GateSpec, Kernel, PaddedPlan
from .backend import XLA


class Choices(NamedTuple):
    """Runs with the same number of entries. Each is given a state, even if it is `from_zero`."""

    runs: tuple[GateSpec, ...]

    def run(
        self, kernel: Kernel, chosen: jax.Array, call: Callable[[GateSpec | PaddedPlan], Arrays]
    ) -> Arrays:
        groups, places = _grouped(kernel, self)
        group, row = read(places, chosen)

        def run_from(own: GateSpec | PaddedPlan) -> Arrays:
            return call(
                own._replace(arrays=read(own.arrays, row)) if isinstance(own, PaddedPlan) else own
            )

        return jax.lax.switch(group, [functools.partial(run_from, own) for own in groups])


class Chosen(NamedTuple):
    choices: Choices
    number: Array
    """All samples of a `vmap` must have the same."""


def for_channels(kernel: Kernel) -> Kernel:
    return kernel if kernel.undoes_channels else XLA


@functools.lru_cache(maxsize=16)
def _grouped(kernel: Kernel, choices: Choices) -> tuple[list[GateSpec | PaddedPlan], np.ndarray]:
    """Stacks of the plans of one shape, and by itself each run that the kernel must compile. Then
    each run's group, and its row there."""
    plans, members = kernel.plan_choices(choices.runs), defaultdict[Hashable, list[int]](list)
    for number, plan in enumerate(plans):
        shapes = tuple(x.shape for x in jax.tree.leaves(plan and plan.arrays))
        members[number if plan is None else (plan.static, shapes)].append(number)
    groups, places = list[GateSpec | PaddedPlan](), np.zeros((len(plans), 2), np.int32)
    for group, numbers in enumerate(members.values()):
        places[numbers] = [(group, row) for row in range(len(numbers))]
        if own := [plan for number in numbers if (plan := plans[number])]:
            stacked = jax.tree.map(lambda *rows: np.stack(rows), *(plan.arrays for plan in own))
            groups.append(own[0]._replace(arrays=stacked))
        else:
            groups.append(choices.runs[numbers[0]]._replace(from_zero=False))
    return groups, places
