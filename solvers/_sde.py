"""`solve_sde`, the public call."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint._trees import PyTree

from ._arguments import Request, count_samples
from ._fixed.stochastic import Stochastic
from ._problem.checks import known, require
from ._problem.noise import Diffusion
from ._problem.options import Options, PerSample, Times
from ._problem.system import Functions
from ._solution import Solution
from ._solve import solve_request

_CHOICES = {
    "noise": ("diagonal", "general"),
    "calculus": ("ito", "stratonovich"),
    "method": ("euler", "heun", "milstein"),
    "gradient": ("adjoint", "forward"),
}


def solve_sde(
    drift: Callable[[jax.Array, PyTree, PyTree], PyTree],
    diffusion: Callable[[jax.Array, PyTree, PyTree], PyTree],
    y0: PyTree,
    ts: Times,
    key: jax.Array,
    args: PyTree = None,
    *,
    step: ArrayLike,
    noise: Literal["diagonal", "general"] = "diagonal",
    calculus: Literal["ito", "stratonovich"] = "ito",
    method: Literal["euler", "heun", "milstein"] | None = None,
    batch: bool = False,
    throw: bool = True,
    gradient: Literal["adjoint", "forward"] = "adjoint",
    checkpoints: int | None = None,
) -> Solution:
    """Solve `dy = drift(t, y, args) dt + diffusion(t, y, args) dW` along one Brownian path `W`.

    The solution is differentiable in `y0`, `args` and every array that a function closes over. The
    derivative is exactly that of the values returned.

    Args:
        drift: It returns the same structure and shapes as `y0`.
        diffusion: With diagonal noise it returns those too, and each entry of the state has a
            Brownian motion of its own. With general noise each leaf has one more axis, the last,
            with an entry for each Brownian motion.
        y0, ts, args, batch, throw: As for `solve`.
        key: A JAX random key. With `ts[0]` and `step` it decides the path. With `batch=True`,
            sample `i` has the path of `jax.random.fold_in(key, i)`.
        step: The size of each step.
        calculus: How the equation is meant. It matters if `diffusion` depends on the state.
        method: "euler" (Euler-Maruyama), the default for Itô's calculus; "heun", the default for
            Stratonovich's; or "milstein", for diagonal noise.
        gradient: "forward" also allows `jax.jvp` and `jax.jacfwd`, and makes reverse mode slower.
        checkpoints: How many states a gradient may keep. By default 64 to 1,024, by their size.
    """
    method = method or ("heun" if calculus == "stratonovich" else "euler")
    chosen = noise, calculus, method, gradient
    for (name, choices), value in zip(_CHOICES.items(), chosen, strict=True):
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} is {value!r}. Choose from {str(choices)[1:-1]}.")
    if method == "milstein" and noise == "general":
        raise ValueError(
            'method="milstein" needs diagonal noise, since general noise would need Lévy areas. '
            'Use "euler" or "heun".'
        )
    if step is None or jnp.shape(jnp.asarray(step)):
        raise ValueError(f"step is {step!r}. Give one positive number.")
    require("step", step, lambda h: (h > 0) & (h < jnp.inf), "Give one positive number.")
    if checkpoints is not None and not (isinstance(checkpoints, int) and checkpoints > 0):
        raise ValueError(f"checkpoints is {checkpoints!r}. Give an integer of at least 1.")

    key, samples = _typed(key), count_samples(y0, ts, batch)
    data: PyTree = jax.random.key_data(key)
    if samples is not None:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(samples, dtype=jnp.uint32))
        data = PerSample(jax.random.key_data(keys))
    given = Diffusion(diffusion, noise == "general", data, jax.random.key_impl(key))
    ts, step = _fixed(ts), _fixed(step)
    request = Request(
        Functions(drift, args, diffusion=given, name="drift"),
        ts,
        Options(fixed_step=step, switches=False, anchors=checkpoints),
        max_steps=2**30 - 1,
        throw=throw,
        gradient="forward" if gradient == "forward" else "continuous",
        method="euler",
        samples=samples,
    )
    return solve_request(request, y0, Stochastic(method, calculus == "ito"))


def _typed(key: PyTree) -> jax.Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == jnp.uint32 and len(shape or ()) == 1:
        return jax.random.wrap_key_data(key)
    found = repr(key) if dtype is None else f"{dtype} of shape {shape}"
    raise TypeError(
        f"key is {found}. Give one key, such as jax.random.key(0), after ts. With batch=True, "
        "each sample gets a path of its own from it."
    )


def _fixed(times: PyTree) -> PyTree:
    return times if known(times) is not None else _constant(jnp.asarray(times))


@jax.custom_jvp
def _constant(times: jax.Array) -> jax.Array:
    return times


@_constant.defjvp
def _refuse_tangent(*_: PyTree) -> PyTree:
    raise NotImplementedError(
        "A Brownian path has no derivative in time, so ts and step cannot be differentiated. To "
        "train a duration T, solve over [0, 1] with the drift times T and the diffusion times "
        "sqrt(T). Otherwise apply jax.lax.stop_gradient to the times."
    )
