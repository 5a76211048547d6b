"""One sample's program as a primitive. Each `vmap` adds to its samples, and only when it is lowered
does it become a generated kernel, or else what `vmap` would have made of it."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._gpu.admission import Unavailable
from .._gpu.build import BuildError
from .._translate import Untranslatable
from .._trees import PyTree
from .launch import Level, Program, launch_of
from .paths import Job, Path, note, on_xla, xla_path
from .targets import TARGETS


def in_thread(job: Job, fn: Callable[..., PyTree], *args: PyTree, summed: PyTree = False) -> PyTree:
    """`fn(*args)`, which must capture no tracer.

    `summed` is a prefix of the result. It is true for the parts that the nearest `vmap` adds up
    over its samples, by rules that `fn` has of its own.
    """
    arrays, rest = eqx.partition(args, eqx.is_array)
    operands, structure = jax.tree.flatten(arrays)
    if any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in operands):
        return job.alone(fn, *on_xla(job, "it takes a typed random key", args))

    def flat(*operands: jax.Array) -> PyTree:
        return fn(*eqx.combine(jax.tree.unflatten(structure, operands), rest))

    traced, results = jax.make_jaxpr(flat, return_shape=True)(*operands)
    flags = tuple(jax.tree.leaves(jax.tree.broadcast(summed, results)))
    program = Program(traced, flags, job, jax.enable_x64.value)
    if traced.effects:
        found = program(*on_xla(job, "it has a side effect", operands))
    else:
        found = _in_thread_p.bind(*operands, program=program, levels=())
    return jax.tree.unflatten(jax.tree.structure(results), found)


def _by_xla(*operands: jax.Array, program: Program, levels: Sequence[Level]) -> list[jax.Array]:
    if not levels:
        return program.job.alone(program.__call__, *operands)
    fn: Callable[..., Any] = program
    for k, level in enumerate(levels):
        out_axes = [None if own and k == 0 else 0 for own in program.summed]
        fn = jax.vmap(
            fn, tuple(0 if own else None for own in level.mapped), out_axes, axis_size=level.size
        )
    return fn(*operands)


def _obstacle(platform: str | None, context: Any, samples: int) -> str | None:
    if context.lowering_parameters.for_export:
        return "an exported program may run on another machine"
    if platform is None or not samples:
        return "kernels are generated only for samples on a CPU or an NVIDIA GPU"
    if getattr(context.axis_context, "num_devices", None) != 1:
        return "the program runs on several devices"
    return None


def _lower(
    platform: str | None,
    context: mlir.LoweringRuleContext,
    *operands: object,
    program: Program,
    levels: Sequence[Level],
) -> PyTree:
    job, samples = program.job, math.prod(level.size for level in levels)
    rule: Callable[..., PyTree] = functools.partial(_by_xla, program=program, levels=levels)
    path = None
    with jax.enable_x64(program.x64), jax.numpy_dtype_promotion("standard"):
        if (reason := _obstacle(platform, context.module_context, samples)) is None:
            try:
                rule, detail = launch_of(str(platform), program, levels)
                path = Path(job.name, "native", detail)
            except Untranslatable as error:
                reason = f"it {error}"
            except (Unavailable, BuildError, OSError) as error:
                reason = str(error)
                if not job.insisted and levels:
                    _warn_once(reason)
            except Exception as error:
                if job.insisted:
                    raise
                # XLA can still run it, so a fault in the translator need not stop the user.
                _warn_once(reason := f"its translation failed with {error!r}")
        note(path or xla_path(job, str(reason)))
        return mlir.lower_fun(rule, multiple_results=True)(context, *operands)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Small systems will run on XLA, which is slower, since {reason}.", stacklevel=2)


def _result_types(*_: object, program: Program, levels: Sequence[Level]) -> PyTree:
    sizes = [level.size for level in reversed(levels)]
    return [
        jax.core.ShapedArray((*sizes[: len(sizes) - own], *x.shape), x.dtype, x.weak_type)
        for x, own in zip(program.traced.out_avals, program.summed, strict=True)
    ]


def _batch(
    axis: Any, operands: Sequence[jax.Array], axes: PyTree, *, program: Program, levels: tuple
) -> PyTree:
    if all(own is None for own in axes):
        return _in_thread_p.bind(*operands, program=program, levels=levels), [None] * len(
            program.summed
        )
    operands = [
        x if own is None else jnp.moveaxis(x, own, 0) for x, own in zip(operands, axes, strict=True)
    ]
    out_axes = [None if own and not levels else 0 for own in program.summed]
    levels = *levels, Level(axis.size, tuple(own is not None for own in axes))
    if axis.spmd_name or axis.explicit_mesh_axis:
        operands = on_xla(program.job, "the program runs on several devices", operands)
        return _by_xla(*operands, program=program, levels=levels), out_axes
    return _in_thread_p.bind(*operands, program=program, levels=levels), out_axes


def _run(*operands: jax.Array, **given: Any) -> PyTree:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_in_thread_p.bind, **given))(*operands)


_in_thread_p = Primitive("adjoint_in_thread")
_in_thread_p.multiple_results = True
_in_thread_p.def_impl(_run)
_in_thread_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[_in_thread_p] = _batch
for _platform in (*TARGETS, None):
    mlir.register_lowering(_in_thread_p, functools.partial(_lower, _platform), _platform)
