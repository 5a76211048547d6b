"""`Piecewise`, and the slices that several of them cut a pulse into."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import Array, Numbers, as_own_array
from .._base.checks import USE_DOUBLE, Fault, array_module, finite_fault
from .pulse_precision import resolution_fault


class Piecewise(eqx.Module):
    """A piecewise-constant coefficient for `Evolve`, like `qml.pulse.pwc`.

    The coefficient is `values[k]` during time slice `k`. By default, the slices divide the gate's
    time from `t0` to `t1` equally.

    `times` sets the edges of the slices instead, in increasing order. With one more time than there
    are values, the coefficient is zero before the first time and after the last. With one fewer,
    the times are the edges between slices, and the first and last slices have no outer end. Both
    `values` and `times` may be trained.
    """

    values: Array
    times: Array | None

    def __init__(self, values: Numbers, times: Numbers | None = None) -> None:
        self.values = _vector("values", values)
        self.times = None if times is None else _vector("times", times)
        if not len(self.values):
            raise ValueError("Piecewise got no values. Give one for each slice.")
        if self.times is not None and abs(len(self.times) - (count := len(self.values))) != 1:
            raise ValueError(
                f"Piecewise got {len(self.times)} times for {count} values. Give the {count + 1} "
                f"edges of the slices, or the {count - 1} between them."
            )
        for fault in self._faults():
            fault.raise_if_known()

    def _faults(self) -> list[Fault]:
        faults = [finite_fault("A value of Piecewise", self.values)]
        if self.times is None:
            return faults
        times = array_module(self.times).asarray(self.times)
        order = Fault(times[:-1] - times[1:], 0, _out_of_order)
        return [*faults, finite_fault("A time of Piecewise", times), order]

    def _resolution_faults(self, size: Array) -> list[Fault]:
        """That float32 resolves each slice between given times, for an observable of this size."""
        if self.times is None:
            return []
        values = self.values if len(self.times) > len(self.values) else self.values[1:-1]
        strengths = jnp.abs(values) * size
        fault = resolution_fault(self.times[:-1], self.times[1:], strengths, varies=True)
        return [Fault(fault.errors, fault.limit, _unresolved)]

    def _steps(self, t0: jax.Array, t1: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its edges in the order that the gate meets them, and the values before, between and
        after those."""
        values = jnp.asarray(self.values)
        if self.times is None:
            return t0 + (t1 - t0) * (np.arange(1, len(values)) / len(values)).astype(
                t0.dtype
            ), values
        values = jnp.pad(values, 1) if len(self.times) > len(values) else values
        edges, values = (jnp.where(t1 < t0, x[::-1], x) for x in (jnp.asarray(self.times), values))
        return edges.astype(t0.dtype), values

    def _ranks(self, is_reversed: jax.Array) -> Array:
        """Where each of `_steps`' edges goes on a tie with the gate's start, -1, or its end, 1.

        A given edge counts as a little early, so that of two gates which meet there, just one has
        its gradient. One that closes the last slice counts as late, which keeps that slice whole.
        """
        if self.times is None:
            return np.zeros(len(self.values) - 1, int)
        ranks = np.where(np.arange(len(self.times)) == len(self.values), 2, -2)
        return jnp.where(is_reversed, -ranks[::-1], ranks)

    def _at(self, t: jax.Array, t0: jax.Array, t1: jax.Array) -> jax.Array:
        edges, values = self._steps(t0, t1)
        sign = jnp.where(t1 < t0, -1, 1)
        # Just past the solver's rounding, so that it too meets a tie on the side of its rank.
        reach = (
            4 * jnp.finfo(edges.dtype).eps * jax.lax.stop_gradient(jnp.maximum(abs(t0), abs(t1)))
        )
        edges += sign * reach * jnp.asarray(self._ranks(t1 < t0), edges.dtype)
        return (
            values[jnp.searchsorted(sign * edges, sign * t, "right")] if len(edges) else values[0]
        )


def has_times(coefficient: object) -> bool:
    return isinstance(coefficient, Piecewise) and coefficient.times is not None


def _unresolved(index: int, _: float) -> str:
    return (
        f"Piecewise's times[{index}] and times[{index + 1}] are so close, for their size, that "
        f"float32 cannot resolve the slice between them. Measure time from a nearer origin, or "
        f"{USE_DOUBLE}"
    )


def _out_of_order(index: int, _: float) -> str:
    return (
        f"Piecewise's times[{index + 1}] is before times[{index}]. Give them in increasing order."
    )


def _vector(name: str, given: Numbers) -> Array:
    array = as_own_array(given)
    if jnp.iscomplexobj(array):
        raise TypeError(
            f"The {name} of Piecewise are complex. Give real numbers: a complex drive is two real "
            "ones, on X and on Y."
        )
    if array.ndim != 1:
        raise ValueError(
            f"The {name} of Piecewise have the shape {array.shape}. Give a vector, and a "
            "Piecewise for each term."
        )
    return array


def slice_angles(
    coefficients: Sequence[Piecewise | Array], t0: jax.Array, t1: jax.Array
) -> list[jax.Array]:
    """For each coefficient, its value on each of the common slices times that slice's duration."""
    sliced = [c for c in coefficients if isinstance(c, Piecewise)]
    counts = {len(c.values) for c in sliced} - {1}
    if len(counts) > 1 or any(map(has_times, sliced)):
        return _merged(coefficients, t0, t1)
    count = max(counts, default=1)
    values = (c.values if isinstance(c, Piecewise) else c for c in coefficients)
    return [jnp.broadcast_to(jnp.asarray(x) * ((t1 - t0) / count), (count,)) for x in values]


def _merged(
    coefficients: Sequence[Piecewise | Array], t0: jax.Array, t1: jax.Array
) -> list[jax.Array]:
    """Each slice's values go by how many edges are sorted before it, and not by its time. A slice
    of no length then has values too, which the gradient of edges that coincide needs."""
    sliced = {k: c for k, c in enumerate(coefficients) if isinstance(c, Piecewise)}
    if not any(map(has_times, coefficients)):  # far from zero, edges would be rounded
        t0, t1 = jnp.zeros_like(t0), t1 - t0
    steps = {k: c._steps(t0, t1) for k, c in sliced.items()}
    edges = jnp.concatenate([jnp.stack([t0, t1]), *(own for own, _ in steps.values())])
    owners = np.repeat([-1, -2, *steps], [1, 1, *(len(own) for own, _ in steps.values())])
    ranks = [np.array([-1, 1]), *(c._ranks(t1 < t0) for c in sliced.values())]
    along = jax.lax.stop_gradient(jnp.where(t1 < t0, -edges, edges))
    order = jnp.lexsort((jnp.concatenate(ranks), along))
    met = jnp.asarray(owners)[order][:-1]
    is_inside = jnp.cumsum(met == -1) > jnp.cumsum(met == -2)
    durations = jnp.where(is_inside, jnp.diff(edges[order]), 0)
    return [
        durations * (steps[k][1][jnp.cumsum(met == k)] if k in steps else jnp.asarray(c))
        for k, c in enumerate(coefficients)
    ]
