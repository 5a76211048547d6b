"""Forward-mode and higher derivatives where a damping channel has `gamma = 1`.

There the slope of a coherence is infinite, and the channels' table puts a huge number in its place.
Reverse mode multiplies by that number last. A tangent carries it through the later gates, where its
rounding error can swallow the finite part of the derivative. So a tangent is taken twice: at 1, to
see which results are infinitely steep, and one rounding error below 1, for the slopes of the rest.
"""

import functools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from adjoint._engine.program import Packed, Skeleton, pack
from adjoint._engine.segment import Segment, Wanted
from adjoint._tracing.loops import repeat, select
from adjoint._tracing.mapped_like import mapped_like
from adjoint._trees import PyTree

from .._base.arrays import take
from .._gates.channel_table import is_damping, is_huge
from .._gates.channels import alike_channels
from .._gates.gate import Gate
from .noisy_run import NoisyRun
from .repeated import RepeatedGates

_Moving = dict[int, jax.Array]
"""The arrays that have a tangent, or their tangents, by their places among all the arrays."""


class Damped(Segment):
    """Runs `program`, and observes what that does. It hands on no state."""

    program: Segment
    gammas: jax.Array
    """Copies of the rates of its damping channels. Their tangents say which of them move."""

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        inputs = pack((self.program, y))
        return None, _observed(inputs.skeleton, inputs.arrays, self.gammas).unpack()

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        y, observed, saved = self.program.forward(y)
        return None, _guarded(observed, self.gammas), (y, saved)

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        inner = Wanted(wanted.parameters.program, wanted.state)
        y, *bars = self.program.backward(saved[0], None, observed_bar, saved[1], inner)
        y_bar, bar = _guarded(bars, self.gammas)
        nothing: PyTree = None
        return y, y_bar, Damped(bar, nothing)


def with_full_damping(program: Segment, gates: Gate | RepeatedGates) -> Segment:
    """`program`, made safe for any damping channels among its `gates`."""
    operations = (gates if isinstance(gates, Gate) else gates.shared)._operations
    if operations.are_unitary or not any(is_damping(op.type) for op in operations):
        return program
    return Damped(program, _gammas(gates))


def _gammas(gates: Gate | RepeatedGates) -> jax.Array:
    if isinstance(gates, RepeatedGates):
        each = jax.vmap(lambda own: _gammas(eqx.combine(own, gates.shared)), axis_size=gates.length)
        return each(gates.stacked)
    groups = [at[:, 0] for op, _, at in alike_channels(gates._operations) if is_damping(op.type)]
    return jnp.concatenate([take(gates._matrices.flat().real, own) for own in groups])


def _run(skeleton: Skeleton, arrays: Sequence[jax.Array]) -> Packed:
    program, y = skeleton.fill(arrays)
    return pack(program.run(y)[1])


def _below_one(skeleton: Skeleton, values: _Moving, dots: _Moving, flag: jax.Array) -> _Moving:
    """The `values`. If `flag` is true, each rate that moves from 1 is one rounding error lower."""
    places = skeleton.spread(range(len(skeleton.constants)), None)
    nodes = jax.tree.leaves(places, is_leaf=lambda node: isinstance(node, NoisyRun))
    of_rates = {node.numbers.rates for node in nodes if isinstance(node, NoisyRun)}
    return values | {
        i: jnp.where(flag & (x == 1) & (dots[i] != 0), 1 - jnp.finfo(x.dtype).epsneg, x)
        for i, x in values.items()
        if i in of_rates
    }


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _observed(skeleton: Skeleton, arrays: list[jax.Array], gammas: jax.Array) -> Packed:
    return _run(skeleton, arrays)


@functools.partial(_observed.defjvp, symbolic_zeros=True)
def _observed_jvp(skeleton: Skeleton, primals: PyTree, tangents: PyTree) -> tuple[Packed, Packed]:
    """It is not linear in the tangents. The engine never transposes it."""
    (arrays, gammas), (dots, gammas_dot) = primals, tangents
    moving = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, SymbolicZero)}
    point = {i: jnp.asarray(arrays[i]) for i in moving}

    def of_moving(given: _Moving) -> Packed:
        return _run(skeleton, [given.get(i, x) for i, x in enumerate(arrays)])

    @jax.jit
    def attempt(point: _Moving) -> tuple[Packed, Packed]:
        values, slopes = jax.jvp(of_moving, (point,), (moving,))
        return values, eqx.filter(slopes, eqx.is_inexact_array)

    if isinstance(gammas_dot, SymbolicZero):
        values, slopes = attempt(point)
        return values, _or_zeros(values, slopes)

    def one_pass(number: jax.Array, held: PyTree) -> PyTree:
        values, slopes = attempt(_below_one(skeleton, point, moving, number == 1))
        return *select(number == 0, (values, slopes), held[:2]), slopes

    # A loop, so that the circuit is compiled once, and is run once at any other rate.
    pace = _pace(gammas, gammas_dot)
    values, slopes = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, point))
    values, at_one, below = repeat(
        0, 1 + jnp.int32(pace > 0), one_pass, (values, slopes, slopes), primals
    )

    def chosen(at_one: jax.Array, below: jax.Array) -> jax.Array:
        scale = jnp.where(pace > 0, jnp.minimum(pace, 1), jnp.inf).astype(at_one.real.dtype)
        is_steep = is_huge(abs(at_one) / scale)
        return jnp.where(is_steep, jnp.where(at_one.real < 0, -jnp.inf, jnp.inf), below)

    slopes = _guarded(jax.tree.map(chosen, at_one, below), gammas, pace > 0)
    return values, _or_zeros(values, slopes)


def _or_zeros(values: Packed, slopes: Packed) -> Packed:
    pairs = zip(values.arrays, slopes.arrays, strict=True)
    dots = [zero_from_primal(x, symbolic_zeros=True) if dot is None else dot for x, dot in pairs]
    return Packed(dots, values.skeleton)


def _pace(gammas: jax.Array, gammas_dot: jax.Array) -> jax.Array:
    """The largest tangent of a rate that is 1."""
    return jnp.max(jnp.where(gammas == 1, abs(gammas_dot), 0), initial=0)


def _guarded(tree: PyTree, gammas: jax.Array, is_refused: jax.Array | bool = False) -> PyTree:
    """`tree`, whose tangent is NaN along a rate that is 1, and in every direction if refused."""
    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(_guard(arrays, gammas, jnp.asarray(is_refused)), rest)


@jax.custom_jvp
def _guard(arrays: PyTree, gammas: jax.Array, is_refused: jax.Array) -> PyTree:
    return mapped_like(arrays, (gammas, is_refused))


@_guard.defjvp
def _guard_jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    _, gammas, is_refused = primals
    is_refused |= _pace(gammas, tangents[1]) > 0
    # A NaN written out would set off `jax.debug_nans` though nothing is refused.
    factor = jnp.sqrt(jnp.where(is_refused, -1.0, 1.0))

    def spoiled(dot: jax.Array) -> jax.Array:
        is_steep = jnp.any(gammas == 1) & is_huge(dot)
        return dot * jnp.where(is_steep, jnp.inf, factor).astype(dot.real.dtype)

    return _guard(*primals), _guarded(jax.tree.map(spoiled, tangents[0]), gammas, is_refused)
