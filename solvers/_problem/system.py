"""The user's functions, each traced once into a function of the state vector."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from adjoint._tracing.closures import Hoisted, hoist
from adjoint._tracing.settings import JaxSettings
from adjoint._tracing.varying import Axes, vary, vary_captured
from adjoint._tracing.vmap_apart import vmap_apart
from adjoint._trees import PyTree

from .._switches.field import Field
from .flattening import Flattening
from .matrices import MassForm
from .noise import Diffusion
from .options import Event, Jumps, PerSample, is_per_sample, marked_leaves, unmarked
from .problem import Instant, Save, System


class _Jump(eqx.Module):
    update: Hoisted | None

    def __call__(self, t: jax.Array, y: jax.Array, instant: Instant) -> jax.Array:
        return y if self.update is None else self.update(t, y, instant.which)


class _Observe(eqx.Module):
    fn: Hoisted

    def __call__(self, t: jax.Array, y: jax.Array, save: Save) -> jax.Array:
        return self.fn(t, y)


class _Conditions(eqx.Module):
    each: tuple[Hoisted, ...]

    def __call__(self, t: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.stack([condition(t, y) for condition in self.each])

    def one(self, t: jax.Array, y: jax.Array, which: jax.Array) -> jax.Array:
        return _switch(which, self.each, t, y)


class _React(eqx.Module):
    each: tuple[Hoisted | None, ...]

    def __call__(self, t: jax.Array, y: jax.Array, instant: Instant) -> jax.Array:
        return _switch(instant.which, [fn or (lambda t, y: y) for fn in self.each], t, y)


def _switch(which: jax.Array, branches: Sequence[Any], t: jax.Array, y: jax.Array) -> jax.Array:
    return jax.lax.switch(which, [lambda t, y, fn=fn: fn(t, y) for fn in branches], t, y)


def _as_arrays(args: PyTree) -> PyTree:
    """Floats and NumPy arrays become JAX arrays, so that new values reuse a compiled solve, and
    a traced index works. A module's own floats are often settings, and stay as they are."""

    def convert(leaf: object) -> PyTree:
        numeric = isinstance(leaf, np.ndarray | np.inexact) and leaf.dtype.kind in "iufcb"
        return jnp.asarray(leaf) if numeric or isinstance(leaf, float | complex) else leaf

    return jax.tree.map(convert, args, is_leaf=lambda node: isinstance(node, eqx.Module))


class Functions(NamedTuple):
    f: Callable[..., PyTree]
    args: PyTree
    jumps: Jumps | None = None
    events: Sequence[Event] = ()
    observe: Callable[..., PyTree] | None = None
    diffusion: Diffusion | None = None
    name: str = "f"
    mass: PyTree = None
    mass_form: MassForm | None = None


def trace_system(
    given: Functions, samples: int | None, *rest: Any
) -> tuple[System, Flattening | None]:
    """Also the flattening of what is observed."""
    flags = marked_leaves(given)
    if not any(jax.tree.leaves(flags)):
        return _trace_with_arrays(given, *rest)
    own, shared = eqx.partition(unmarked(given), flags)
    stacked, common = vmap_apart(
        lambda x: _trace_with_arrays(eqx.combine(x, shared), *rest), own, samples or 0
    )
    return eqx.combine(jax.tree.map(PerSample, stacked), common, is_leaf=is_per_sample)


def _trace_with_arrays(given: Functions, *rest: Any) -> tuple[System, Flattening | None]:
    """`_trace`, with `args` as arrays unless a function needs their values in Python."""
    try:
        return _trace(given._replace(args=_as_arrays(given.args)), *rest)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return _trace(given, *rest)


def _trace(
    given: Functions,
    flattening: Flattening,
    time_dtype: DTypeLike,
    switches: bool,
    caller: JaxSettings,
    axes: Axes,
) -> tuple[System, Flattening | None]:
    """`axes` are those along which the solve varies, inside `jax.shard_map`."""
    f, args, jumps, events, observe, *_ = given
    args, form, size = vary(args, axes), given.mass_form, sum(flattening.sizes)
    equations = None if form is None else form.equations(given.mass)
    is_extended = form is not None and form.is_extended

    def like(shape: tuple[int, ...], dtype: DTypeLike) -> PyTree:
        return vary(jnp.zeros(shape, dtype), axes)

    def traced(fn: Callable[..., jax.Array], *more: Any) -> Hoisted:
        inputs = like((), time_dtype), like((size << is_extended,), flattening.dtype), *more
        return vary_captured(hoist(lambda *x: vary(fn(*x), axes), *inputs), axes, *inputs)

    def call(fn: Callable[..., PyTree], t: jax.Array, y: jax.Array, *more: jax.Array) -> PyTree:
        state = flattening.unflatten(y)
        with caller.restored():
            return fn(t, state, args, *more)

    def slope(t: jax.Array, y: jax.Array) -> jax.Array:
        found = flattening.flatten_result(call(f, t, y), given.name)
        return found if equations is None else equations.field(found, y)

    def of_state(fn: PyTree, name: str, *more: Any) -> PyTree:
        def flat(t: jax.Array, y: jax.Array, *more: Any) -> jax.Array:
            found = flattening.flatten_result(call(fn, t, y, *more), name)
            return found if equations is None else equations.extended(found)

        return None if fn is None else traced(flat, *more)

    def of_condition(fn: PyTree, number: int) -> Hoisted:
        def flat(t: jax.Array, y: jax.Array) -> jax.Array:
            return _real_scalar(call(fn, t, y), number).astype(flattening.dtype)

        return traced(flat)

    parts: dict[str, Any] = {}
    if jumps is not None and jnp.asarray(jumps.times).size:
        parts["jump_times"] = jnp.asarray(jumps.times, time_dtype).reshape(-1)
        parts["jump"] = _Jump(of_state(jumps.update, "The update of jumps", like((), jnp.int32)))
    if events:
        numbered = list(enumerate(events))
        parts["conditions"] = _Conditions(tuple(of_condition(e.condition, i) for i, e in numbered))
        parts["react"] = _React(
            tuple(of_state(e.update, f"The update of event {i}") for i, e in numbered)
        )
        parts["directions"] = tuple(event.direction for event in events)
        parts["stops"] = tuple(event.update is None for event in events)
    flattenings: list[Flattening] = []

    def observed(t: jax.Array, y: jax.Array) -> jax.Array:
        assert observe is not None
        seen = call(observe, t, y)
        flattenings.append(Flattening.of(seen, name="The result of observe"))
        return flattenings[-1].flatten(seen).astype(flattening.dtype)

    if observe is not None:
        parts["observe"] = _Observe(traced(observed))
    if given.diffusion is not None:
        parts["noise"] = given.diffusion.traced(call, traced, like, flattening)
    if equations is not None and is_extended:
        own = like((size,), flattening.dtype)
        parts["extend"] = vary_captured(hoist(equations.extended, own), axes, own)
    field = Field.of(traced(slope), switches, None if form is None else form.constraints)
    return System(field, **parts), next(iter(flattenings), None)


def _real_scalar(value: Any, number: int) -> jax.Array:
    if eqx.is_array_like(value):
        value = jnp.asarray(value)
        if value.size == 1 and value.dtype.kind in "fiu":
            return value.reshape(())
        value = f"{value.dtype} of shape {value.shape}"
    raise TypeError(
        f"The condition of event {number} returned {value}. Return one real number that passes "
        "through zero at the event, such as y - 1 in place of y > 1."
    )
