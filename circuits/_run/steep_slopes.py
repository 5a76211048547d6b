"""Makes NaN the derivatives of an entropy or a fidelity that may be infinite.

A rate at an end of its range can lift an eigenvalue of the state from zero, in proportion to
itself. The slope of `-x log x` or of `sqrt(x)` is infinite there, which a costate cannot hold.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.mapped_like import mapped_like

from .._base.arrays import take
from .._gates.channels import alike_channels
from .._gates.gate import Gate
from .._gates.table import Rule, Takes
from .._measure.information import IsSteep, Spectral
from .._measure.measurements import Measurement, Result
from .repeated import RepeatedGates


def steepness_of(measurements: Sequence[Measurement]) -> list[Measurement]:
    """What `guard_steep` needs to have measured."""
    return jax.lax.stop_gradient(
        [IsSteep(one) for one in measurements if isinstance(one, Spectral)]
    )


def guard_steep(
    program: Gate | RepeatedGates, measurements: Sequence[Measurement], results: list[Result]
) -> list[Result]:
    """`results` are those of `measurements`, and then of their `steepness_of`."""
    flags, results = iter(results[len(measurements) :]), results[: len(measurements)]
    for place, one in enumerate(measurements):
        if isinstance(one, Spectral):
            result, is_steep = jnp.asarray(results[place]), jnp.asarray(next(flags)).any()
            rates, at_end = _rates_of(program)
            results[place] = result + _zero(rates, is_steep & at_end).astype(result.dtype)
    return results


def _rates_of(program: Gate | RepeatedGates) -> tuple[jax.Array, jax.Array]:
    """All its rates, and whether each is at an end of its range."""
    if isinstance(program, RepeatedGates):
        each = jax.vmap(
            lambda own: _rates_of(eqx.combine(own, program.shared)), axis_size=program.length
        )
        return each(program.stacked)
    rates, at_end = [jnp.zeros(0)], [jnp.zeros(0, bool)]
    for op, _, positions in alike_channels(program._operations):
        if op.type.takes is Takes.RATES:
            own = list(take(program._matrices.flat().real, positions).T)
            rates += [own[rule.place] for rule in op.type.rules]
            at_end += [_is_at_end(rule, own) for rule in op.type.rules]
    for _, pulse in program._taking(Takes.PULSE):
        for _, values in pulse.sampled_rates():
            rates.append(jnp.ravel(values))
            at_end.append(jnp.broadcast_to(jnp.all(values == 0), rates[-1].shape))
    return jnp.concatenate(rates), jnp.concatenate(at_end)


def _is_at_end(rule: Rule, rates: Sequence[jax.Array]) -> jax.Array:
    before, (rate, *after) = rates[: rule.place], rates[rule.place :]
    margin = 16 * jnp.finfo(rate.dtype).eps * (1 + abs(rate))
    return ~(
        rule.holds(*before, rate - margin, *after) & rule.holds(*before, rate + margin, *after)
    )


@jax.custom_jvp
def _zero(rates: jax.Array, is_refused: jax.Array) -> jax.Array:
    """Its derivative is NaN in each rate that `is_refused`."""
    return mapped_like(jnp.zeros((), rates.dtype), (rates, is_refused))


@_zero.defjvp
def _zero_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # A NaN written out would set off `jax.debug_nans` though nothing is refused.
    slopes = jnp.sqrt(jnp.where(primals[1], -1, 0).astype(primals[0].dtype))
    return _zero(*primals), jnp.sum(slopes * tangents[0])
