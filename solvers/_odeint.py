"""`odeint`, for code that was written for `jax.experimental.ode`."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint._trees import PyTree

from ._problem.flattening import Flattening
from ._problem.options import Options, Times
from ._solve import solve


def odeint(
    func: Callable[..., PyTree],
    y0: PyTree,
    t: Times,
    *args: PyTree,
    rtol: ArrayLike = 1.4e-8,
    atol: ArrayLike = 1.4e-8,
    mxstep: ArrayLike = float("inf"),
    hmax: ArrayLike = float("inf"),
) -> PyTree:
    """The solution of `y' = func(y, t, *args)` at the times `t`, as from JAX's own `odeint`.

    `mxstep` is the number of steps for each time in `t`; here they share one total. A positive
    `rtol` is raised to what the state's precision can deliver, since the default is below that
    of float32. A failure raises, and does not return a wrong number.
    """
    floor = 4 * Flattening.of(y0).eps
    with jax.ensure_compile_time_eval():
        rtol = jnp.where(jnp.asarray(rtol) >= 0, jnp.maximum(rtol, floor), rtol)
    intervals = max(jnp.asarray(t).size - 1, 1)

    def field(t: jax.Array, y: PyTree, args: PyTree) -> PyTree:
        # JAX's odeint takes any result with the right entries: a list for an array, say.
        return _shaped_like(y, func(y, t, *args))

    options = Options(max_step=None if isinstance(hmax, float) and hmax == float("inf") else hmax)
    controls: PyTree = {"rtol": rtol, "atol": atol, "max_steps": mxstep * intervals}
    return solve(field, y0, t, args, options=options, **controls).ys


def _shaped_like(y: PyTree, result: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(y)
    found = [jnp.asarray(leaf) for leaf in jax.tree.leaves(result)]
    if [x.size for x in found] != [x.size for x in leaves]:
        if sum(x.size for x in found) != sum(x.size for x in leaves):
            return result
        ends = list(itertools.accumulate(x.size for x in leaves))
        found = jnp.split(jnp.concatenate([x.ravel() for x in found]), ends[:-1])
    return jax.tree.unflatten(
        structure, [x.reshape(like.shape) for x, like in zip(found, leaves, strict=True)]
    )
