"""`sweep`, the one `jax.custom_vjp` that every reverse-mode gradient goes through."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._tracing.mapped_like import mapped_like
from .._tracing.settings import JaxSettings
from .._trees import PyTree, is_zero
from .derivatives import tangent
from .program import Kept, Packed, Program, Sparse, pack
from .segment import Segment

Gradient = Literal["adjoint", "forward"]


def sweep(
    segment: Segment, y0: PyTree, *, chunk: int | None = None, gradient: Gradient = "adjoint"
) -> tuple[PyTree, PyTree]:
    """Run `segment` from the state `y0`. Return the final state and the segment's observations.

    JAX differentiates the result through the segment's own `backward` method, so no intermediate
    state is stored unless the segment saves it. Higher derivatives come from the same two methods.

    Args:
        chunk: The most cotangents or tangents to carry at once, when many share one forward run,
            as in `jax.jacrev`. A smaller number takes less memory.
        gradient: `"adjoint"` allows reverse mode. `"forward"` also allows `jax.jvp` and
            `jax.jacfwd`, at the cost of a second forward run in reverse mode.
    """
    if gradient not in ("adjoint", "forward"):
        raise ValueError(f'gradient={gradient!r} is not known. Pass "adjoint" or "forward".')
    inputs = pack((segment.hoisted(lambda: y0), y0))
    program = Program(inputs.skeleton, JaxSettings.current(), chunk)
    if gradient == "forward":
        return _forward(program, False, inputs.arrays)[0].unpack()
    return _sweep(program, inputs.arrays).unpack()


class _Residuals(eqx.Module):
    inputs: list[jax.Array]
    kept: Kept
    trained: tuple[bool, ...] = eqx.field(static=True)
    output_types: tuple[Any, ...] = eqx.field(static=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sweep(program: Program, inputs: list[jax.Array]) -> Packed:
    return mapped_like(program.run(inputs), inputs)


def _sweep_forward(program: Program, primals: list[Any]) -> tuple[Packed, _Residuals]:
    inputs = [primal.value for primal in primals]
    outputs, kept = _forward(program, True, inputs)
    assert kept is not None
    trained = tuple(primal.perturbed and _is_inexact(primal.value) for primal in primals)
    return outputs, _Residuals(inputs, kept, trained, tuple(map(jax.typeof, outputs.arrays)))


def _sweep_backward(program: Program, residuals: _Residuals, bar: Packed) -> tuple[Sparse]:
    if is_zero(bars := _nonzero(bar.arrays)):
        return ([None] * len(residuals.inputs),)
    return (_backward(program, residuals, bars),)


_sweep.defvjp(_sweep_forward, _sweep_backward, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(program: Program, keep: bool, inputs: list[jax.Array]) -> tuple[Packed, Kept | None]:
    outputs, kept = program.forward(inputs) if keep else (program.run(inputs), None)
    return mapped_like(outputs, inputs), kept


@functools.partial(_forward.defjvp, symbolic_zeros=True)
def _forward_jvp(program: Program, keep: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    """What is kept needs no tangent, since that of the backward pass starts from the inputs."""
    (inputs,), (outputs, kept) = primals, _forward(program, keep, *primals)
    absent = [None] * len(outputs.arrays)
    types = list(map(jax.typeof, [*inputs, *outputs.arrays]))
    wanted = [*[False] * len(inputs), *map(_is_inexact, outputs.arrays)]
    dots = tangent(program, [*inputs, *absent], types, [*_nonzero(*tangents), *absent], wanted)
    outputs_dot = Packed(_or_zeros(outputs.arrays, dots[len(inputs) :]), outputs.skeleton)
    return (outputs, kept), (outputs_dot, jax.tree.map(_zero, kept))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(program: Program, residuals: _Residuals, bars: Sparse) -> Sparse:
    found = program.backward(residuals.trained, residuals.inputs, residuals.kept, bars)
    return mapped_like(found, (residuals.inputs, bars))


@functools.partial(_backward.defjvp, symbolic_zeros=True)
def _backward_jvp(program: Program, primals: PyTree, tangents: PyTree) -> PyTree:
    (residuals, bars), found = primals, _backward(program, *primals)
    types = [*map(jax.typeof, residuals.inputs), *residuals.output_types]
    direction = _nonzero([*tangents[0].inputs, *tangents[1]])
    wanted = [*(bar is not None for bar in found), *[False] * len(bars)]
    dots = tangent(program, [*residuals.inputs, *bars], types, direction, wanted)
    return found, _or_zeros(found, dots[: len(found)])


def _is_inexact(value: object) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def _nonzero(values: Sequence[Any]) -> Sparse:
    return [
        None if x is None or isinstance(x, SymbolicZero) or not _is_inexact(x) else jnp.asarray(x)
        for x in values
    ]


def _zero(value: jax.Array) -> SymbolicZero:
    return zero_from_primal(value, symbolic_zeros=True)


def _or_zeros(values: Sparse, dots: Sparse) -> list[Any]:
    pairs = zip(values, dots, strict=True)
    return [_zero(x) if dot is None and x is not None else dot for x, dot in pairs]
