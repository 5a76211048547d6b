"""What a step of a DAE must meet besides its error estimate."""

import jax
import jax.numpy as jnp

from .._algebra.jacobian import uneven
from .._lax.reductions import greatest, total
from .._problem.method import Rate, Trial
from .._problem.norm import scaled
from .._problem.problem import Problem


def on_constraints(
    problem: Problem, rate: Rate, s: jax.Array, end: jax.Array, y: jax.Array, trial: Trial
) -> Trial:
    """The step, brought back to the constraints, and failed if it has gone over to another root.

    What a step starts with off the constraints counts as its error however short it is, so no
    step would be accepted.
    """
    constraints = problem.constraints
    assert constraints is not None
    _, factored = constraints.linearised(rate, end, trial.y)

    def offset(g: jax.Array) -> jax.Array:
        return constraints.of_algebraic(factored.solve(constraints.of_algebraic(g)))

    # Between two roots ∂g/∂z is singular. So its value at the start, over that at the end, has a
    # negative eigenvalue. Less the identity, that one stands out under repeated products.
    units = problem.norm.allowed(jnp.abs(y))

    def repeated(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        image = -offset(jax.jvp(lambda y: rate(s, y), (y,), (x * units,))[1]) / units - x
        return scaled(image, greatest(jnp.abs(image))), scaled(total(image * x), total(x * x))

    first = constraints.of_algebraic(0 * y + uneven(len(y)).astype(y.dtype))
    changes = jax.lax.scan(repeated, first, length=3)[1]
    has_turned = (changes[-1] < -1) & (changes[-2] < -1)
    trial = trial._replace(converged=trial.converged & ~has_turned)
    if problem.forward.fixed_step is not None:
        return trial
    correction = offset(rate(end, trial.y))
    return trial._replace(y=trial.y + correction, error=jnp.maximum(trial.error, abs(correction)))
