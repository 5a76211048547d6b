"""The parameter integral of the continuous adjoint, and its error control.

It feeds nothing back, so it is a quadrature: two running sums, not a copy of the
parameters for each stage.

In a batch each sample keeps its own integral for the small parameters. The large ones are summed
over samples as they are made, which leaves no sample an integral to control. Each controls a
witness in its place: the integrand along one fixed random direction in those parameters, with
an entry for each entry of the state.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import select
from adjoint._trees import PyTree

from .._lax.packing import Group, Packing
from .._lax.pullback import accumulate, pull, pull_if, zeros_for
from .._lax.reductions import greatest, rms
from .._methods.explicit import local_error, row
from .._methods.tableaux import Tableau
from .._problem.norm import SMALL_LEAF, scaled
from .state import AdjointProblem, call_field

_OWN_ENTRIES = 256


class Integral(NamedTuple):
    own: PyTree
    """One sample's integrals: for its own parameters, the witness and the offsets."""
    shared: PyTree


class Sums(NamedTuple):
    """The integrand over one step, weighted to give its mean, and estimates of its error."""

    mean: PyTree
    error: PyTree
    in_time: jax.Array | None
    """The mean of λ·∂f/∂t, if the invariant needs it."""


class Stages(NamedTuple):
    at: Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]
    """The time, state and costate of a stage."""
    cells: jax.Array | None
    h: jax.Array
    """The step, as a change in `t`."""


def _sizes(group: Group, array: jax.Array, unit: jax.Array) -> jax.Array:
    """The size of each entry of small leaves, or of each larger leaf as a whole, over `unit`."""
    sizes = jnp.abs(array).astype(unit.dtype) * (1 / unit)
    return barrier(sizes if group.entrywise else group.rms(sizes))


def _worst(group: Group, error: jax.Array, allowed: jax.Array) -> jax.Array:
    ratios = scaled(error, allowed)
    return greatest(group.rms(ratios) if group.entrywise else ratios)


def _split(field: PyTree, trained: PyTree, marked: PyTree, batch: bool) -> tuple[PyTree, PyTree]:
    """Masks of the trained leaves that each sample keeps for itself, and of the others."""
    leaves, structure = jax.tree.flatten(field)
    wanted = [flag and x.size > 0 for flag, x in zip(jax.tree.leaves(trained), leaves, strict=True)]
    own = [w and flag for w, flag in zip(wanted, jax.tree.leaves(marked), strict=True)]
    room = _OWN_ENTRIES
    for i in sorted(range(len(leaves)), key=lambda i: leaves[i].size):
        if wanted[i] and not own[i] and (not batch or leaves[i].size <= max(room, SMALL_LEAF)):
            own[i], room = True, room - leaves[i].size
    shared = [w and not o for w, o in zip(wanted, own, strict=True)]
    return jax.tree.unflatten(structure, own), jax.tree.unflatten(structure, shared)


def _direction(leaf: jax.Array, seed: int) -> jax.Array:
    """Scattered values at the leaf's own scale. A hash compiles faster than `jax.random`."""
    bits = jnp.arange(leaf.size, dtype=jnp.uint32) + np.uint32(0x9E3779B9 * (seed + 1) % 2**32)
    for multiplier in 0x85EBCA6B, 0xC2B2AE35:
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    scale = rms(jnp.abs(leaf).astype(jnp.promote_types(leaf.real.dtype, jnp.float32)))
    noise = (bits.astype(jnp.float32) / 2.0**31 - 1).astype(scale.dtype).reshape(leaf.shape)
    return (noise * jnp.where(scale > 0, scale, 1)).astype(leaf.dtype)


class Quadrature:
    """The integral of the costate times the field's derivative in its parameters."""

    def __init__(self, adjoint: AdjointProblem, tableau: Tableau) -> None:
        self.tableau = tableau
        self.adjoint, self.field = adjoint, adjoint.problem.system.field
        self.own, self.shared = _split(
            self.field, adjoint.trained.field, adjoint.own.field, adjoint.problem.settings.batch
        )
        self.direction = None
        leaves, structure = jax.tree.flatten(eqx.filter(self.field, self.shared))
        if leaves and self._controlled:
            self.direction = jax.tree.unflatten(
                structure, [_direction(x, i) for i, x in enumerate(leaves)]
            )
        witness = None if self.direction is None else adjoint.ys[0]
        parts = eqx.filter(self.field, self.own), witness, adjoint.offsets
        self.packing = Packing(parts, adjoint.small_leaf)
        packed = self.packing.join((parts[0], *jax.tree.map(jnp.zeros_like, parts[1:])))
        one = jnp.ones_like(adjoint.unit)
        pairs = zip(self.packing.groups, packed, strict=True)
        self.sizes = [jnp.maximum(_sizes(group, x, one), 1) for group, x in pairs]

    @property
    def _controlled(self) -> bool:
        problem = self.adjoint.problem
        return not problem.settings.seminorm and problem.backward.fixed_step is None

    def blank_sums(self) -> Sums:
        zeros = self.packing.zeros()
        error = [zeros] * len(self.tableau.estimates) if self._controlled else None
        return Sums(zeros, error, 0 * self.adjoint.unit if self.adjoint.follows_time else None)

    def begin(self) -> Integral:
        return Integral(self.blank_sums().mean, zeros_for(self.field, self.shared))

    def gradients(self, integral: Integral) -> tuple[PyTree, PyTree]:
        return self.packing.split(integral.own)[0], integral.shared

    def take_offsets(self, integral: Integral) -> tuple[Integral, PyTree]:
        *rest, offsets = self.packing.split(integral.own)
        own = self.packing.join((*rest, jax.tree.map(jnp.zeros_like, offsets)))
        return integral._replace(own=own), offsets

    def stage(self, sums: Sums, j: PyTree, stages: Stages) -> tuple[Sums, jax.Array, jax.Array]:
        """Add stage `j`. The field and the costate's product with its Jacobian come with that."""
        (t, y, costate), cells = stages.at(j), stages.cells
        inputs = y, self.adjoint.offsets, None if sums.in_time is None else t
        slope, own, (y_bar, offsets, t_bar) = pull(
            call_field, self.field, self.own, inputs, (t, cells), costate
        )
        tableau, witness = self.tableau, None
        if isinstance(j, int) and not (tableau.weights[j] or any(x[j] for x in tableau.estimates)):
            return sums, slope, y_bar
        if self.direction is not None:
            _, change = eqx.filter_jvp(
                lambda field: field(t, y, cells), (self.field,), (self.direction,)
            )
            witness = jnp.zeros_like(y) if change is None else costate * change
        part = barrier(self.packing.join((own, witness, offsets)))
        mean, error = accumulate(sums.mean, part, row(tableau.weights, j, y)), None
        if sums.error is not None:
            pairs = zip(sums.error, tableau.estimates, strict=True)
            error = [accumulate(total, part, row(weights, j, y)) for total, weights in pairs]
        in_time = accumulate(sums.in_time, t_bar, row(tableau.weights, j, y))
        return Sums(mean, error, in_time), slope, y_bar

    def errors(
        self, integral: Integral, sums: Sums, h: jax.Array, worth: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The error ratio in the worst leaf, with an absolute tolerance and without one. `worth`
        is the size of the costate times the state, in units of the largest cotangent."""
        rules, unit = self.adjoint.problem.backward, self.adjoint.unit
        required = desired = jnp.zeros_like(unit)
        if sums.error is None:
            return required, desired
        columns = integral.own, barrier(accumulate(integral.own, sums.mean, h)), *sums.error
        for group, size, *arrays in zip(self.packing.groups, self.sizes, *columns, strict=True):
            before, after, *estimates = (_sizes(group, array, unit) for array in arrays)
            error = local_error(estimates) * jnp.abs(h).astype(unit.dtype)
            rtol = jnp.maximum(rules.rtol, float(jnp.finfo(group.dtype).eps))
            relative = rtol * jnp.maximum(before, after)
            # A gradient has the units of the worth, over those of its parameter.
            atol = rules.atol * (
                1 if worth is None else jnp.clip(1, worth / size / 100, 100 * worth / size)
            )
            required = jnp.maximum(required, _worst(group, error, relative + atol))
            desired = jnp.maximum(desired, _worst(group, error, relative))
        return required, desired

    def advance(self, integral: Integral, accepted: PyTree, sums: Sums, stages: Stages) -> Integral:
        """Add a step if it was accepted."""
        stage_at, cells, h = stages
        own = select(accepted, barrier(accumulate(integral.own, sums.mean, h)), integral.own)
        shared = integral.shared
        if jax.tree.leaves(shared):
            used = np.flatnonzero(self.tableau.weights)
            ts, ys, costates = jax.vmap(stage_at)(jnp.asarray(used, jnp.int32))
            weights = h.astype(ys.dtype) * jnp.asarray(self.tableau.weights[used, None], ys.dtype)

            def at_all_stages(field: PyTree, _: None, points: PyTree) -> jax.Array:
                return jax.vmap(field, (0, 0, None))(*points)

            part, _ = pull_if(
                accepted, True, at_all_stages, self.field, self.shared, None, (ts, ys, cells),
                weights * costates,
            )  # fmt: skip
            shared = accumulate(shared, part)
        return Integral(own, shared)
