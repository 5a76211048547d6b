"""What the windows of a search have shown of how the state moves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import select

_GROUPS = 8


class Landmarks(NamedTuple):
    """States on the way: where each of a few groups of entries was highest and lowest, and last
    where the laws were kept worst."""

    states: jax.Array
    scores: jax.Array

    @classmethod
    def at(cls, y: jax.Array) -> "Landmarks":
        count = 2 * min(len(y), _GROUPS) + 1
        return cls(jnp.tile(y, (count, 1)), jnp.full(count, -jnp.inf, y.dtype))

    def after(self, ys: jax.Array, conserved: jax.Array, peak: jax.Array) -> "Landmarks":
        groups = len(self.scores) // 2
        heights = ys @ np.eye(groups, dtype=ys.dtype)[np.arange(len(peak)) % groups]
        drifts = jnp.abs(jnp.diff(ys, axis=0, append=ys[-1:]) @ conserved.T)
        drifts = jnp.nan_to_num(drifts / (jnp.abs(conserved) @ peak)[None]).max(1, keepdims=True)
        scores = jnp.hstack([heights, -heights, drifts])
        best = scores.argmax(0)
        between = (ys[best[-1]] + ys[jnp.minimum(best[-1] + 1, len(ys) - 1)]) / 2
        states, is_new = jnp.vstack([ys[best[:-1]], between]), scores.max(0) > self.scores
        return Landmarks(
            jnp.where(is_new[:, None], states, self.states), jnp.fmax(scores.max(0), self.scores)
        )


class Motion(NamedTuple):
    extreme: jax.Array
    """The value of each entry that was furthest from zero."""
    swing: jax.Array
    """The range of each entry in the last window."""
    early_swing: jax.Array
    """That in an early window in which it turned back, to see whether it is dying down."""
    turns: jax.Array
    resting: jax.Array
    """For how many windows it has hardly moved."""

    @property
    def peak(self) -> jax.Array:
        return jnp.abs(self.extreme)

    @property
    def shares(self) -> jax.Array:
        return jnp.where(self.peak > 0, self.swing / self.peak, 0)

    @property
    def stillness(self) -> float:
        return max(1e-6, 100 * float(jnp.finfo(self.peak.dtype).eps))

    def after(self, ys: jax.Array, is_early: jax.Array) -> "Motion":
        low, high = jnp.minimum(ys.min(0), self.extreme), jnp.maximum(ys.max(0), self.extreme)
        new = self._replace(extreme=jnp.where(high >= -low, high, low), swing=jnp.ptp(ys, 0))
        travel, eps = jnp.abs(jnp.diff(ys, axis=0)).sum(0), float(jnp.finfo(ys.dtype).eps)
        turns = (travel > 2.5 * new.swing) & (new.shares > 100 * self.stillness)
        # A slow drift is not rest: it moves further in each window.
        most = jnp.minimum(1.5 * self.shares.max() + 16 * eps, self.stillness)
        is_first = turns.any() & (is_early | ~self.early_swing.any())
        return new._replace(
            early_swing=select(is_first, new.swing, self.early_swing),
            turns=turns & ~is_first,
            resting=select(new.shares.max() <= most, self.resting + 1, 0),
        )

    def on_own_side(self, y: jax.Array) -> jax.Array:
        """An entry that dies out can overshoot zero by its error, to where a field is clipped."""
        is_tiny = jnp.abs(y) < self.stillness / 10 * self.peak
        return jnp.where(is_tiny, jnp.copysign(y, self.extreme), y)

    def oscillates(self, least: float, most: float) -> jax.Array:
        """Whether the swing has changed by a factor within these bounds."""
        ratio = self.swing / self.early_swing
        return jnp.any(self.turns & (ratio > least) & (ratio < most))
