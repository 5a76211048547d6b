"""The table of operations that are not unitary. The channels are PennyLane's.

A channel on one wire is given by what it does to the density matrix, and not by Kraus matrices.
Those hold square roots of the rates, whose derivatives are infinite at zero.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._base.arrays import Array
from .table import GateType, Mixing, Rule, Takes


def _coherence(gamma: jax.Array) -> jax.Array:
    """`sqrt(1 - gamma)`. At 1 it is taken just inside the range, so that a product of two such
    roots, or of one with zero, has the derivative that it tends to."""
    rest = 1 - gamma
    return jnp.sqrt(rest + jnp.where(rest == 0, 1e-200 if rest.dtype == jnp.float64 else 1e-36, 0))


def is_damping(row: GateType) -> bool:
    """Whether it takes the `_coherence` of its first rate."""
    return row.rates[:1] == ("gamma",)


def is_huge(slopes: jax.Array) -> jax.Array:
    """Whether they hold the whole slope of `_coherence` at 1."""
    return abs(slopes) > (1e50 if slopes.real.dtype == jnp.float64 else 1e9)


def with_infinities(slopes: jax.Array, rates: jax.Array) -> jax.Array:
    """Derivatives in rates. Those that are huge at a rate of 1 are infinite."""
    return slopes * jnp.where((rates == 1) & is_huge(slopes), jnp.inf, 1).astype(slopes.dtype)


def _damping(gamma: jax.Array, p: jax.Array | float = 0.0) -> Mixing:
    return Mixing(p * gamma, (1 - p) * gamma, _coherence(gamma))


def _relaxation(pe: jax.Array, t1: jax.Array, t2: jax.Array, tg: jax.Array) -> Mixing:
    relaxed = -jnp.expm1(-tg / t1)
    return Mixing(pe * relaxed, (1 - pe) * relaxed, jnp.exp(-tg / t2))


def _probability(place: int) -> Rule:
    return Rule(lambda *rates: (rates[place] >= 0) & (rates[place] <= 1), "from 0 to 1", place)


def _is_a_duration(pe: Array, t1: Array, t2: Array, tg: Array) -> Array:
    return (tg >= 0) & (tg < float("inf"))


_RELAXATION_RULES = (
    _probability(0),
    Rule(lambda pe, t1, t2, tg: t1 > 0, "positive", 1),
    Rule(lambda pe, t1, t2, tg: (t2 > 0) & (t2 <= 2 * t1), "positive, and at most 2 t1", 2),
    Rule(_is_a_duration, "finite, and not negative", 3),
)
# Two rates that add up to 1 may pass it by their rounding.
_RESET_RULES = _probability(0), Rule(lambda a, b: (b >= 0) & (a + b <= 1 + 1e-7), "0 to 1 - p0", 1)
_ONE, _TWO = (_probability(0),), (_probability(0), _probability(1))

_WITH_RATES: list[tuple[str, tuple[str, ...], Callable[..., Mixing], tuple[Rule, ...]]] = [
    ("AmplitudeDamping", ("gamma",), _damping, _ONE),
    ("GeneralizedAmplitudeDamping", ("gamma", "p"), _damping, _TWO),
    ("PhaseDamping", ("gamma",), lambda gamma: Mixing(0, 0, _coherence(gamma)), _ONE),
    ("DepolarizingChannel", ("p",), lambda p: Mixing(2 * p / 3, 2 * p / 3, 1 - 4 * p / 3), _ONE),
    ("BitFlip", ("p",), lambda p: Mixing(p, p, 1 - p, p), _ONE),
    ("PhaseFlip", ("p",), lambda p: Mixing(0, 0, 1 - 2 * p), _ONE),
    ("ResetError", ("p0", "p1"), lambda p0, p1: Mixing(p1, p0, 1 - p0 - p1), _RESET_RULES),
    ("ThermalRelaxationError", ("pe", "t1", "t2", "tg"), _relaxation, _RELAXATION_RULES),
]

_ROWS = [
    *(
        GateType(name, 1, takes=Takes.RATES, rates=rates, mixing=mixing, rules=rules)
        for name, rates, mixing, rules in _WITH_RATES
    ),
    # Its own mixing is for a word of I alone. Any other is a flip, between Clifford gates.
    GateType(
        "PauliError",
        None,
        takes=Takes.RATES,
        label="{text}:{option}",
        rates=("p",),
        mixing=lambda p: Mixing(0, 0, 1),
        rules=_ONE,
    ),
    GateType("QubitChannel", None, takes=Takes.KRAUS),
    GateType("Reset", 1, takes=Takes.COLLAPSE),
    GateType("MidMeasure", 1, takes=Takes.COLLAPSE),
]

CHANNELS = {row.name: row for row in _ROWS}
RESET, MID_MEASURE = CHANNELS["Reset"], CHANNELS["MidMeasure"]


def mixing_of(row: GateType, rates: jax.Array) -> list[jax.Array]:
    """The fields of `Mixing`, as vectors, from a row of rates for each channel."""
    assert row.mixing is not None
    return [jnp.broadcast_to(jnp.asarray(x, rates.dtype), len(rates)) for x in row.mixing(*rates.T)]
