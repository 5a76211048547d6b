"""The segment for a piecewise-constant pulse. It applies a Chebyshev series for each time slice."""

import functools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.segment import Segment, Wanted
from adjoint._trees import PyTree, fill_zeros

from .._base.arrays import add_up
from .._base.pauli_words import Word, anticommuting_groups
from .._dispatch.series import pauli_series
from .._kernel.series import make_schedule, propagate, unpropagate
from .._measure.observable import Observable
from .._measure.pauli_sum import PauliSum
from .._state.register import Register
from .._state.sharded_register import ShardedRegister

_RADIANS_IN_A_STEP = 8


class Generator(eqx.Module):
    """A sum of observables, under any controls. All its Pauli words share one pass."""

    words: tuple[Word, ...] = eqx.field(static=True)
    controls: tuple[tuple[int, int], ...] = eqx.field(static=True)
    register: Register = eqx.field(static=True)

    @classmethod
    def of(
        cls, terms: Sequence[Observable], controls: tuple[tuple[int, int], ...], register: Register
    ) -> "Generator":
        words = (word for one in terms if isinstance(one, PauliSum) for word in one._words)
        return cls(tuple(words), controls, register)

    @staticmethod
    def split(
        terms: Sequence[Observable], amplitudes: Sequence[jax.Array]
    ) -> tuple[PyTree, PyTree]:
        """The terms that are not Pauli sums. Then each word's weight, along a new last axis, and
        the amplitudes of those others."""
        pairs = list(zip(terms, amplitudes, strict=True))
        blank = jnp.zeros_like(amplitudes[0], shape=(*amplitudes[0].shape, 0))
        weights = [
            a[..., None] * jnp.expand_dims(one._weights(a.dtype), range(a.ndim))
            for one, a in pairs
            if isinstance(one, PauliSum)
        ]
        others = [(one, a) for one, a in pairs if not isinstance(one, PauliSum)]
        row = jnp.concatenate([blank, *weights], axis=-1), [a for _, a in others]
        return [one for one, _ in others], row

    def __call__(self, others: Sequence[Observable], row: PyTree, state: jax.Array) -> jax.Array:
        pairs = zip(others, row[1], strict=True)
        images = [amplitude * one._apply(self.register, state) for one, amplitude in pairs]
        if self.words:
            images.append(self.register.apply_words(self.words, row[0], state))
        image = functools.reduce(jnp.add, images) if images else 0 * state
        if not self.controls:
            return image
        wires, values = zip(*self.controls, strict=True)
        return self.register.select(wires, values, image)

    def spectrum(self, others: Sequence[Observable], rows: PyTree) -> tuple[jax.Array, jax.Array]:
        """For each slice, how far the eigenvalues can lie from a centre, and that centre."""
        (weights, amplitudes), groups = rows, np.array(anticommuting_groups(self.words), int)
        centres = weights[:, np.flatnonzero(groups < 0)].sum(axis=1)
        bounds = jnp.zeros_like(centres)
        if (count := groups.max(initial=-1) + 1) > 0:
            bounds += jnp.sqrt(add_up(weights.T**2, groups, count)).sum(axis=0)
        for one, amplitude in zip(others, amplitudes, strict=True):
            bounds += abs(amplitude) * jnp.asarray(one._norm_bound(), bounds.dtype)
        if self.controls:  # where they are not met, the eigenvalue is 0
            return bounds + abs(centres), jnp.zeros_like(centres)
        return bounds, centres

    def centred(self, rows: PyTree) -> PyTree:
        """Less the `spectrum`'s centres. Taken from an image instead, they would drown the rest."""
        is_identity = tuple(not word.support for word in self.words)
        if self.controls or not any(is_identity):
            return rows
        return _zeroed(is_identity, rows[0]), rows[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _zeroed(columns: tuple[bool, ...], weights: jax.Array) -> jax.Array:
    """They keep their tangents. A fused `w - stop_gradient(w)` need not be exactly zero."""
    return jnp.where(np.array([columns]), 0, weights)


_zeroed.defjvp(lambda columns, primals, dots: (_zeroed(columns, *primals), dots[0]))


class Exponential(Segment):
    """Applies `exp(-i A)` for the generator `A` of each slice. Backward, their inverses."""

    generator: Generator
    others: list[Observable]
    rows: PyTree
    schedule: jax.Array

    @classmethod
    def of(
        cls,
        generator: Generator,
        terms: Sequence[Observable],
        angles: Sequence[jax.Array],
        tolerance: float,
        max_steps: int,
    ) -> tuple["Exponential", jax.Array]:
        """With each term's amplitude times each slice's duration. Also how many steps that counts
        as. If they are more than `max_steps`, it does nothing."""
        others, rows = generator.split(terms, angles)
        bounds, centres = generator.spectrum(*jax.lax.stop_gradient((others, rows)))
        steps = bounds.sum() / _RADIANS_IN_A_STEP + 0 * centres.sum()
        schedule = make_schedule(bounds, centres, tolerance, steps <= max_steps)
        return cls(generator, others, generator.centred(rows), schedule), steps

    @property
    def _is_one_pauli_sum(self) -> bool:
        own = self.generator
        is_split = isinstance(own.register, ShardedRegister)
        return bool(own.words) and not (self.others or own.controls or is_split)

    def _series(self, *vectors: jax.Array, trained: bool = False) -> list[jax.Array]:
        register = self.generator.register
        given = register.backend, register.placed(self.generator.words), self.rows[0], self.schedule
        return pauli_series(*given, *vectors, trained=trained)

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        if self._is_one_pauli_sum:
            return self._series(y)[0], None, None
        return propagate(self.generator, self.others, self.rows, self.schedule, y), None, None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        flags, costate = wanted.parameters, fill_zeros(y_out, y_out_bar)
        nothing: PyTree = None
        if self._is_one_pauli_sum:
            y, y_bar, *bars = self._series(y_out, costate, trained=flags.rows[0])
            others_bar, rows_bar = nothing, (bars[0], None) if bars else None
        else:
            given = self.generator, self.others, self.rows, self.schedule
            y, y_bar, others_bar, rows_bar = unpropagate(
                *given, y_out, costate, (flags.others, flags.rows)
            )
        return y, y_bar, Exponential(self.generator, others_bar, rows_bar, nothing)
