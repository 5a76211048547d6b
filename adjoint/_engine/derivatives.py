"""Forward-mode and higher derivatives of a sweep, as one JAX primitive that stores no states.

Let a program have inputs x and outputs F(x), and let c be the outputs' cotangent. Define the scalar
φ(x, c) = Re c·F(x), and write z = (x, c). The gradient of φ in x is what the backward pass returns,
and its gradient in c is F(x). So every derivative of either pass is a derivative of φ.

The primitive differentiates that gradient along a list of directions in z. Its own tangent is the
same primitive with one more direction. Mixed partial derivatives are symmetric, so its transpose is
also the same primitive, with the cotangent in place of one direction.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from .._trees import PyTree
from .program import Program, Sparse


class _Operand(eqx.Module):
    value: Any
    levels: tuple[bool, ...] = eqx.field(static=True)
    """For each `vmap`, from the outermost, whether it leads with an axis for that one."""


_Vector = list[_Operand | None]
"""A point or a direction in z."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    program: Program
    types: tuple[ShapedArray, ...]
    """Of one sample of z."""
    inputs: int
    """How many of z's arrays are the inputs."""
    wanted: tuple[bool, ...]
    """The arrays of z to give the derivative in. Each has an axis for every `vmap`."""
    sizes: tuple[int, ...] = ()
    structure: Any = None
    """Of the point, and then the directions."""

    def __call__(self, vectors: Sequence[_Vector]) -> _Vector:
        leaves, structure = jax.tree.flatten(list(vectors))
        found = iter(
            _derivative_p.bind(*leaves, call=dataclasses.replace(self, structure=structure))
        )
        levels = (True,) * len(self.sizes)
        return [_Operand(next(found), levels) if flag else None for flag in self.wanted]


def tangent(
    program: Program,
    point: Sparse,
    types: Sequence[ShapedArray],
    direction: Sparse,
    wanted: Sequence[bool],
) -> Sparse:
    """The tangent of the inputs' cotangents and of the outputs, where it is `wanted`. Each list has
    an entry for every input, and then for every output or its cotangent."""
    if not (any(wanted) and jax.tree.leaves(direction)):
        return [None] * len(wanted)
    count = sum(constant is None for constant in program.skeleton.constants)
    vectors = jax.tree.map(lambda x: _Operand(x, ()), [list(point), list(direction)])
    return _values(_Call(program, tuple(types), count, tuple(wanted))(vectors))


def _values(vector: _Vector) -> Sparse:
    return [None if one is None else one.value for one in vector]


def _of_one_sample(call: _Call, inputs: Sparse, bars: Sparse, directions: list[Sparse]) -> PyTree:
    count, wanted = call.inputs, call.wanted

    def zeros(place: int) -> jax.Array:
        return ad.instantiate_zeros(ad.Zero(call.types[place]))

    # φ is linear in c, so a direction in c alone takes the place of c.
    for place, direction in enumerate(directions):
        if not jax.tree.leaves(direction[:count]):
            bars, others = direction[count:], directions[:place] + directions[place + 1 :]
            directions = [[*other[:count], *[None] * len(bars)] for other in others]
            wanted = (*wanted[:count], *[False] * len(bars))
            break
    point = [*inputs, *bars]
    for direction in directions:
        pairs = enumerate(zip(point, direction, strict=True))
        point = [zeros(i) if x is None and dot is not None else x for i, (x, dot) in pairs]

    def gradient(z: Sparse, /) -> PyTree:
        inputs: PyTree = z[:count]
        if any(wanted[:count]) and jax.tree.leaves(z[count:]):
            outputs, kept = call.program.forward(inputs)
            found = [
                *call.program.backward(wanted[:count], inputs, kept, z[count:]),
                *outputs.arrays,
            ]
        else:
            found = [*[None] * count, *call.program.run(inputs).arrays]
        return [
            x if x is not None and wanted[i] else zeros(i)
            for i, x in enumerate(found)
            if call.wanted[i]
        ]

    with call.program.settings.restored():
        return functools.reduce(_along, directions, gradient)(point)


def _along(fn: Callable[[Sparse], PyTree], direction: Sparse) -> Callable[[Sparse], PyTree]:
    dots = {i: dot for i, dot in enumerate(direction) if dot is not None}

    def derivative(z: Sparse) -> PyTree:
        def of_moving(moving: dict[int, jax.Array]) -> PyTree:
            return fn([moving.get(i, x) for i, x in enumerate(z)])

        return jax.jvp(of_moving, ({i: z[i] for i in dots},), (dots,))[1]

    return derivative


def _evaluate(*leaves: jax.Array, call: _Call) -> list[jax.Array]:
    def parts(vectors: list[PyTree]) -> tuple[Sparse, Sparse, list[Sparse]]:
        return vectors[0][: call.inputs], vectors[0][call.inputs :], vectors[1:]

    vectors = call.structure.unflatten(map(jnp.asarray, leaves))
    fn: Callable[..., PyTree] = functools.partial(_of_one_sample, call)
    for level, size in reversed(list(enumerate(call.sizes))):
        axes = parts([[0 if x and x.levels[level] else None for x in v] for v in vectors])
        fits = call.program.chunk is None or size <= call.program.chunk
        fn = jax.vmap(fn if fits else call.program.in_chunks(fn), axes, axis_size=size)
    return fn(*parts([_values(vector) for vector in vectors]))


def _types(*_: ShapedArray, call: _Call) -> list[ShapedArray]:
    types = [
        own.to_tangent_aval() for own, flag in zip(call.types, call.wanted, strict=True) if flag
    ]
    for size in reversed(call.sizes):
        types = [unmapped_aval(size, 0, own) for own in types]
    return types


def _is_operand(node: object) -> bool:
    return isinstance(node, _Operand)


def _batch(data: Any, leaves: Sequence[jax.Array], axes: PyTree, *, call: _Call) -> PyTree:
    if all(axis is None for axis in axes):
        return _derivative_p.bind(*leaves, call=call), [None] * sum(call.wanted)
    operands, outer = jax.tree.flatten(call.structure.unflatten(leaves), is_leaf=_is_operand)
    vectors = jax.tree.unflatten(
        outer,
        [
            _Operand(
                x.value if axis is None else jnp.moveaxis(x.value, axis, 0),
                (axis is not None, *x.levels),
            )
            for x, axis in zip(operands, axes, strict=True)
        ],
    )
    found = dataclasses.replace(call, sizes=(data.size, *call.sizes))(vectors)
    return jax.tree.leaves(found), [0] * sum(call.wanted)


def _where(keep: Callable[[object], bool], vector: _Vector) -> _Vector:
    return [one if one is not None and keep(one.value) else None for one in vector]


def _jvp(leaves: Sequence[jax.Array], tangents: PyTree, *, call: _Call) -> PyTree:
    vectors, terms = call.structure.unflatten(leaves), []
    for place, dots in enumerate(call.structure.unflatten(tangents)):
        if any(dots := _where(lambda dot: not isinstance(dot, ad.Zero), dots)):
            others = [one for i, one in enumerate(vectors) if i == 0 or i != place]
            terms.append(jax.tree.leaves(call([*others, dots])))
    total = [functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)]
    return _derivative_p.bind(*leaves, call=call), total


def _transpose(bars: PyTree, *leaves: PyTree, call: _Call) -> list[jax.Array | None]:
    vectors, remaining = call.structure.unflatten(leaves), iter(bars)
    (place,) = [i for i, v in enumerate(vectors) if any(_where(ad.is_undefined_primal, v))]
    linear, levels = _where(ad.is_undefined_primal, vectors[place]), (True,) * len(call.sizes)
    given = [_Operand(next(remaining), levels) if flag else None for flag in call.wanted]
    vectors[place] = _where(lambda bar: not isinstance(bar, ad.Zero), given)
    if not any(vectors[place]):
        return [None] * len(leaves)
    found = dataclasses.replace(call, wanted=tuple(one is not None for one in linear))(vectors)
    totals = iter(
        total.value.sum(tuple(i for i, mapped in enumerate(own.levels) if not mapped))
        for own, total in zip(linear, found, strict=True)
        if own is not None and total is not None
    )
    return [next(totals) if ad.is_undefined_primal(leaf) else None for leaf in leaves]


_derivative_p = Primitive("adjoint_derivative")
_derivative_p.multiple_results = True
_derivative_p.def_impl(_evaluate)
_derivative_p.def_abstract_eval(_types)
mlir.register_lowering(_derivative_p, mlir.lower_fun(_evaluate, multiple_results=True))
batching.fancy_primitive_batchers[_derivative_p] = _batch
ad.primitive_jvps[_derivative_p] = _jvp
ad.primitive_transposes[_derivative_p] = _transpose
