"""Checks that rounding has not built up over a deep circuit in single precision.

Each gate's matrix is rounded to about one part in ten million. Errors of unrelated gates mostly
cancel, but a gate that is repeated makes the same error every time. That shows in two ways: the
state's norm drifts, which is measured, and its phases drift, which is estimated from the angles.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.segment import Segment, Wanted
from adjoint._trees import PyTree

from .._base.checks import USE_DOUBLE, Fault
from .._base.pauli_words import Word
from .._state.register import Register

_MOST_ERROR = 1e-3
_FEWEST_CHECKED_GATES = 8192
"""Fewer gates cannot reach that error, at one float32 epsilon each."""


def is_deep(gates: int, dtype: np.dtype) -> bool:
    return dtype == np.complex64 and gates >= _FEWEST_CHECKED_GATES


class WithNorm(Segment):
    """Runs `program`, and observes what that does and then the norm, which has no gradient."""

    program: Segment
    register: Register = eqx.field(static=True)

    def _norm(self, y: jax.Array) -> jax.Array:
        return jnp.sqrt(self.register.expect_words([Word(0, 0)], jax.lax.stop_gradient(y))[0])

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        y, observed = self.program.run(y)
        return y, (observed, self._norm(y))

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        y, observed, saved = self.program.forward(y)
        norm = self._norm(y)
        return y, (observed, norm), (saved, norm)

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        inner_saved, norm = saved

        def after_norm(leaf: jax.Array) -> jax.Array:
            """Unless the sweep waits for the norm, XLA copies the state that it overwrites."""
            return jnp.where(jnp.isnan(norm), 0.0, leaf) if eqx.is_inexact_array(leaf) else leaf

        y, y_bar, bar = jax.tree.map(after_norm, self.program).backward(
            y_out,
            y_out_bar,
            None if observed_bar is None else observed_bar[0],
            inner_saved,
            Wanted(wanted.parameters.program, wanted.state),
        )
        return y, y_bar, WithNorm(bar, self.register)


def drift_faults(
    norm: jax.Array | None, angles: PyTree, shared: PyTree = (), rounds: int = 1
) -> list[Fault]:
    """The checks on a state made by `angles` once and by `shared` angles `rounds` times.

    A circuit that is not deep has no measured `norm`, and no checks.
    """
    if norm is None:
        return []
    norm, angles, shared = jax.lax.stop_gradient((norm, angles, shared))
    drift = abs(norm - 1)
    error = jnp.hypot(_angle_error(angles, 1), _angle_error(shared, rounds))
    # A state that is NaN has another cause, which another check names.
    return [Fault(jnp.nan_to_num(jnp.stack([drift, error]), nan=0), _MOST_ERROR, _too_deep)]


def _angle_error(angles: PyTree, times: int) -> jax.Array:
    """The standard deviation of the sum of their rounding errors. Equal angles have equal ones."""
    rows = [jnp.ravel(x).astype(np.float32) for x in jax.tree.leaves(angles)]
    sizes = abs(jnp.concatenate([jnp.zeros(1, np.float32), *rows]))

    def deviations(sizes: jax.Array) -> jax.Array:
        return (jnp.nextafter(sizes, np.float32(np.inf)) - sizes) * (times / 12**0.5)

    def by_value() -> jax.Array:
        ordered, places = jnp.sort(sizes), jnp.arange(len(sizes))
        firsts = jax.lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), places, 0))
        # The first n odd numbers add up to n squared.
        return jnp.sqrt(jnp.sum((2 * (places - firsts) + 1) * deviations(ordered) ** 2))

    # Sorting takes longer than a small circuit does, so first try all the errors in line.
    bound = deviations(sizes).sum()
    return jax.lax.cond(bound > _MOST_ERROR / 2, by_value, lambda: bound)


def _too_deep(_: int, error: float) -> str:
    return (
        f"This circuit has too many gates for single precision: their rounding errors add up to "
        f"about {error:.2g} of the state. Use fewer gates, or {USE_DOUBLE}"
    )
