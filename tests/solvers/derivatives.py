"""The derivative of a scalar result of a solve, by each of the ways that a user can take it."""

import jax
import jax.numpy as jnp
import pytest

from adjoint.solvers import BackwardProbe, Options, Status, solve

WAYS = {
    "default": {},
    "discrete": {"gradient": "discrete"},
    "forward": {"gradient": "forward"},
    "stiff": {"method": "stiff"},
    "batch": {"batch": True},
}


def ways(*names):
    """For `parametrize`. Only the default is in the first tier."""
    return ["default", *(pytest.param(name, marks=pytest.mark.slow) for name in names)]


def differentiate(field, problem, x, way="default", loss=lambda ys: jnp.ravel(ys[-1])[0], **given):
    """The loss, its derivative by `x`, and the status. `problem(x)` gives `y0`, `ts` and `args`."""
    is_batch, options = way == "batch", given.pop("options", {})

    def result(x, probe):
        y0, ts, args = problem(x)
        y0 = jnp.asarray(y0, x.dtype)
        y0, ts = jnp.stack([y0, y0]) if is_batch else y0, jnp.asarray(ts, x.dtype)
        settings = {"throw": False, "options": Options(probe=probe, **options)}
        sol = solve(field, y0, ts, args, **WAYS[way], **given, **settings)
        value = loss(sol.ys[0] if is_batch else sol.ys)
        return value, (value, jnp.max(sol.status))

    x = jnp.asarray(x, float)
    if way == "forward":
        slope, (value, status) = jax.jit(jax.jacfwd(result, has_aux=True))(x, None)
        return value, slope, Status(int(status))
    gradient = jax.jit(jax.grad(result, (0, 1), has_aux=True))
    (slope, probe), (value, status) = gradient(x, BackwardProbe((2,) * is_batch))
    return value, slope, Status(int(status) or int(jnp.max(probe.status)))
