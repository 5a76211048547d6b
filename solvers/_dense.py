"""Dense output: the steps that a solve kept, and their derivative in its inputs."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._trees import PyTree

from ._algebra.constraints import velocities
from ._forward.tape import StepBuffer
from ._problem.clock import Window, make_clock
from ._problem.method import Method
from ._problem.options import unmarked
from ._problem.problem import Problem
from ._run import run


class Dense(eqx.Module):
    steps: StepBuffer
    window: Window
    end: jax.Array
    y_end: jax.Array
    method: Method

    def at(self, t: jax.Array) -> jax.Array:
        sign, steps = self.window.sign, self.steps
        s = sign * t - self.window.origin
        held = jnp.arange(steps.capacity + 1) < steps.total
        after = jnp.searchsorted(jnp.where(held, steps.rows.start, jnp.inf), s, "right")
        step = steps.at(steps.held(after.astype(jnp.int32) - 1))
        y = self.method.interpolate(step.curve, step.start, step.end, s)
        # The final state takes over at the end, where the slope in t is still the last step's.
        slope_only = jnp.where(sign * t == sign * self.end, y - jax.lax.stop_gradient(y), 0)
        y = jnp.where(
            sign * t >= sign * self.end, jax.lax.stop_gradient(self.y_end) + slope_only, y
        )
        inside = (sign * t >= self.window.low) & (sign * t <= self.window.high)
        return y * jnp.where(inside & ~jnp.isnan(self.y_end[0]), 1, jnp.nan).astype(y.dtype)

    def remember(self, problem: Problem, y0: jax.Array) -> None:
        """What derivatives start from. It is no field, so that a solution's tree does not depend on
        its functions, and it is lost once that tree is rebuilt."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((problem, y0))):
            vars(self)["_source"] = problem, y0

    def evaluate(self, t: jax.Array) -> jax.Array:
        """With any batch axes, and then those of `t`."""

        def one_sample(dense: Dense, source: PyTree) -> jax.Array:
            if source is None:
                ys = jax.vmap(dense.at)(t.ravel()) + _without_derivative(dense.y_end)[None]
            else:
                fixed, sign = jax.lax.stop_gradient(t.ravel()), dense.window.sign
                found = jax.jvp(jax.vmap(dense.at), (fixed,), (jnp.ones_like(fixed),))
                ys = _following_inputs(
                    (*found, sign * fixed <= sign * dense.end), *source, t.ravel()
                )
            return ys.reshape(*t.shape, dense.y_end.size)

        evaluate, source = one_sample, vars(self).get("_source")
        for _ in range(self.end.ndim):
            evaluate = eqx.filter_vmap(evaluate)
        return evaluate(self, source and (_of_each_sample(source[0]), source[1]))


@jax.custom_vjp
def _without_derivative(y: jax.Array) -> jax.Array:
    return jnp.zeros_like(y)


def _refuse(*_: PyTree) -> PyTree:
    raise NotImplementedError(
        "This solution has passed through jit, vmap or another transform, and its dense output "
        "has lost its derivative in the solve's inputs. Call evaluate in the function that calls "
        "solve, or apply jax.lax.stop_gradient to its result."
    )


_without_derivative.defvjp(lambda y: (jnp.zeros_like(y), None), _refuse)


@eqx.filter_custom_jvp
def _following_inputs(found: PyTree, problem: Problem, y0: jax.Array, t: jax.Array) -> jax.Array:
    """The states at `t`, with their derivatives in the problem, in `y0` and in `t`. `found` has
    those states, their slopes, and whether the solve was still going at each time."""
    return found[0]


@_following_inputs.def_jvp
def _following_inputs_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    def solved(problem: Problem, y0: jax.Array) -> jax.Array:
        start, system = problem.start, problem.system
        first, last = start.ts[:1], jax.lax.stop_gradient(start.ts[-1:])
        bounds = jax.lax.stop_gradient((jnp.minimum(first, last), jnp.maximum(first, last)))
        t = primals[3]
        times = jnp.where((t < bounds[0]) | (t > bounds[1]), jnp.clip(t, *bounds), t)
        order = jnp.argsort(jnp.where(last < first, -times, times))
        ts = jnp.concatenate([first, times[order], last])
        clock = make_clock(*jax.lax.stop_gradient((ts, system.jump_times)))
        problem = dataclasses.replace(
            problem,
            system=dataclasses.replace(system, observe=None),
            start=start._replace(ts=ts, clock=clock),
            settings=dataclasses.replace(problem.settings, dense=0),
        )
        values, _ = run(problem, y0, "forward")
        return values.ys[1:-1][jnp.argsort(order)]

    ys = _following_inputs(*primals)
    dot, ((_, slopes, going), problem, _, t) = jnp.zeros_like(ys), primals
    if tangents[3] is not None:
        # The slopes are the interpolant's, and their own derivatives the field's.
        field = jnp.where(going[:, None], jax.vmap(velocities(problem.system.field))(t, ys), 0)
        dot = (slopes + (field - jax.lax.stop_gradient(field))) * tangents[3].astype(ys.dtype)[
            :, None
        ]
    if jax.tree.leaves(tangents[1:3]):
        dot += eqx.filter_jvp(solved, primals[1:3], tangents[1:3])[1]
    return ys, dot


def _of_each_sample(problem: Problem) -> Problem:
    """A batch as a stack of single problems."""
    settings = dataclasses.replace(problem.settings, samples=None)
    arrays = problem.per_sample(lambda one: eqx.filter(one, eqx.is_array))
    return dataclasses.replace(eqx.combine(arrays, unmarked(problem)), settings=settings)
