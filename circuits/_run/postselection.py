"""Conditions a state on the outcomes that were postselected, and checks that they can happen."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.segment import Segment, Wanted
from adjoint._trees import PyTree, pull_back

from .._base.checks import USE_DOUBLE, Fault
from .._state.register import Register


def least_chance(dtype: np.dtype, is_mixed: bool) -> float:
    """Dividing by less would leave too few digits. A statevector is divided only by its root."""
    least = 1e-12 if jnp.finfo(dtype).bits == 64 else 1e-4
    return least if is_mixed else least**2


@dataclasses.dataclass(frozen=True)
class _Impossible:
    gates: tuple[int, ...]
    """Of each chance. There are none for the chance of all the outcomes together."""
    least: float

    def __call__(self, index: int, error: float) -> str:
        owner = f"MidMeasure (gate {self.gates[index]})" if self.gates else "The circuit"
        remedy = "." if self.least < 1e-10 else f", or {USE_DOUBLE}"
        return (
            f"{owner} postselects on what is impossible, or too unlikely to compute: its "
            f"probability is {max(-error, 0) + 0:.2g}, and must be at least {self.least:g}. "
            f"Postselect on another outcome{remedy}"
        )


def chance_fault(chances: jax.Array, gates: tuple[int, ...], is_mixed: bool) -> Fault:
    """A chance that is NaN has another cause, which another check names."""
    least = least_chance(chances.dtype, is_mixed)
    return Fault(-jnp.nan_to_num(chances, nan=1), -least, _Impossible(gates, least))


class Postselect(Segment):
    """Keeps the part of the state in which the `chosen` wires hold their values, and normalises it.
    It saves its input, and observes the check on the probability of that part."""

    register: Register = eqx.field(static=True)
    chosen: tuple[tuple[int, int], ...] = eqx.field(static=True)

    def _conditioned(self, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        register = self.register
        if self.chosen:
            y = register.select([w for w, _ in self.chosen], [v for _, v in self.chosen], y)
        chance = register.mean(y, y).real
        divisor = jnp.maximum(chance, least_chance(y.dtype, register.is_mixed) / 2)
        return y * (1 / divisor if register.is_mixed else jax.lax.rsqrt(divisor)), chance

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        y_out, chance = self._conditioned(y)
        return y_out, chance_fault(chance[None], (), self.register.is_mixed), y

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        (y_bar,) = pull_back(lambda y: self._conditioned(y)[0], (saved,), True, y_out_bar)
        return saved, y_bar, None
