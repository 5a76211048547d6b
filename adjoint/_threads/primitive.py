"""One sample's program as a primitive. Each `vmap` adds to its samples, and only when it is lowered
does it become a generated kernel, or else what `vmap` would have made of it."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from .._gpu.build import BuildError
from .._gpu.check import Trial
from .._translate import Kernel, Untranslatable, stablehlo_of, translate
from .._trees import PyTree
from .targets import TARGETS, Unavailable, handler_for

_MOST_WORKSPACE_BYTES, _MOST_BYTES_IN_ALL = 1 << 20, 1 << 30
_MOST_SUMMED = 4096


class Job(NamedTuple):
    name: str
    insisted: bool
    """If so, it is an error not to get a kernel."""
    trial: Trial
    """Compares such kernels with XLA, before they are first used on a card."""
    alone: Callable[..., PyTree]
    """`alone(fn, *args)` is the form in which XLA runs a single sample."""


class Path(NamedTuple):
    """How one pass of a solve runs."""

    name: str
    backend: str
    """`"native"` or `"xla"`."""
    detail: str
    """What the kernel holds, or why XLA is used."""


_PATHS = contextvars.ContextVar[list[Path]]("paths")


@contextlib.contextmanager
def noting_paths() -> Iterator[list[Path]]:
    """Those that are chosen while programs are lowered."""
    token = _PATHS.set(paths := list[Path]())
    try:
        yield paths
    finally:
        _PATHS.reset(token)


class _Level(NamedTuple):
    """A `vmap`."""

    size: int
    mapped: tuple[bool, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    traced: ClosedJaxpr
    summed: tuple[bool, ...]
    job: Job
    x64: bool

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        with jax.enable_x64(self.x64):
            return jaxpr_as_fun(self.traced)(*operands)

    def kernel(self, mapped: Sequence[bool]) -> Kernel:
        if (
            sum(x.size for x, own in zip(self.traced.out_avals, self.summed, strict=True) if own)
            > _MOST_SUMMED
        ):
            raise Untranslatable(f"would keep over {_MOST_SUMMED} shared numbers for each sample")
        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
            for x in self.traced.in_avals
        ]
        try:
            traced = jax.jit(self.__call__, keep_unused=True).trace(*types)
            module = stablehlo_of(traced)
        except (NotImplementedError, ValueError) as error:
            raise Untranslatable(f"needs a library or the host ({error})") from None
        kernel = translate(module, mapped)
        if kernel.workspace_bytes > _MOST_WORKSPACE_BYTES:
            raise Untranslatable(
                f"needs {kernel.workspace_bytes} bytes for each thread, of at most "
                f"{_MOST_WORKSPACE_BYTES}"
            )
        return kernel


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
    program = _Program(traced, flags, job, jax.enable_x64.value)
    if traced.effects:
        found = program(*on_xla(job, "it has a side effect", operands))
    else:
        found = _in_thread_p.bind(*operands, program=program, levels=())
    return jax.tree.unflatten(jax.tree.structure(results), found)


def on_xla(job: Job, reason: str, inputs: PyTree) -> PyTree:
    """The `inputs` of a program that gets no kernel, marked with the `reason`."""
    path = _xla_path(job, reason)
    return jax.tree.map(lambda x: _note_p.bind(x, path=path) if eqx.is_array(x) else x, inputs)


def _xla_path(job: Job, reason: str) -> Path:
    if job.insisted:
        raise ValueError(
            f'The {job.name} cannot run as a native kernel, since {reason}. Pass backend="auto".'
        )
    return Path(job.name, "xla", f"No kernel is generated, since {reason}.")


def _note(path: Path) -> None:
    if path not in (paths := _PATHS.get([])):
        paths.append(path)


def _by_xla(*operands: jax.Array, program: _Program, levels: Sequence[_Level]) -> list[jax.Array]:
    if not levels:
        return program.job.alone(program.__call__, *operands)
    fn: Callable[..., Any] = program
    for k, level in enumerate(levels):
        out_axes = [None if own and k == 0 else 0 for own in program.summed]
        fn = jax.vmap(
            fn, tuple(0 if own else None for own in level.mapped), out_axes, axis_size=level.size
        )
    return fn(*operands)


def _by_kernel(
    *operands: jax.Array, program: _Program, levels: Sequence[_Level], call: Callable[..., PyTree]
) -> list[jax.Array]:
    sizes = [level.size for level in reversed(levels)]

    def spread(k: int, x: jax.Array) -> jax.Array:
        """An operand that any `vmap` maps leads with the axes of all."""
        kept = [a for a, level in enumerate(reversed(levels)) if level.mapped[k]]
        shape = *sizes, *x.shape[len(kept) :]
        return (
            jax.lax.broadcast_in_dim(x, shape, [*kept, *range(len(sizes), len(shape))])
            if kept
            else x
        )

    *results, _ = call(*(spread(*pair) for pair in enumerate(operands)))
    pairs = zip(results, program.summed, strict=True)
    return [x.sum(len(sizes) - 1, x.dtype) if own and sizes else x for x, own in pairs]


def _launch(platform: str, program: _Program, levels: Sequence[_Level]) -> tuple[Callable, str]:
    """A function of the operands, and what it does."""
    target, job, sizes = TARGETS[platform], program.job, [level.size for level in reversed(levels)]
    count = len(program.traced.in_avals)
    if not target.is_here():
        raise Untranslatable(f"is compiled for {target.name}, which this machine lacks")
    kernel = program.kernel([any(level.mapped[k] for level in levels) for k in range(count)])
    target.admit(job.trial, job.insisted)
    samples, room = math.prod(sizes), max(kernel.workspace_bytes, 16)
    slots = min(samples, target.most_slots, _MOST_BYTES_IN_ALL // room)
    results = [jax.ShapeDtypeStruct((*sizes, *x.shape), x.dtype) for x in program.traced.out_avals]
    results.append(jax.ShapeDtypeStruct((slots, room), np.uint8))
    given = {"key": target.load(kernel), "samples": samples, "slots": slots}
    call = jax.ffi.ffi_call(handler_for(platform), results)
    detail = (
        f"One kernel of {kernel.lines} lines on {target.name}, for {samples} sample"
        f"{'s' * (samples > 1)}. Each thread has a workspace of {kernel.workspace_bytes} bytes."
    )
    return functools.partial(call, **{name: np.int64(x) for name, x in given.items()}), detail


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
    program: _Program,
    levels: Sequence[_Level],
) -> PyTree:
    job, samples = program.job, math.prod(level.size for level in levels)
    rule, path = functools.partial(_by_xla, program=program, levels=levels), None
    with jax.enable_x64(program.x64), jax.numpy_dtype_promotion("standard"):
        if (reason := _obstacle(platform, context.module_context, samples)) is None:
            try:
                call, detail = _launch(str(platform), program, levels)
                rule = functools.partial(_by_kernel, program=program, levels=levels, call=call)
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
        _note(path or _xla_path(job, str(reason)))
        return mlir.lower_fun(rule, multiple_results=True)(context, *operands)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Small systems will run on XLA, which is slower, since {reason}.", stacklevel=2)


def _result_types(*_: object, program: _Program, levels: Sequence[_Level]) -> PyTree:
    sizes = [level.size for level in reversed(levels)]
    return [
        jax.core.ShapedArray((*sizes[: len(sizes) - own], *x.shape), x.dtype, x.weak_type)
        for x, own in zip(program.traced.out_avals, program.summed, strict=True)
    ]


def _batch(
    axis: Any, operands: Sequence[jax.Array], axes: PyTree, *, program: _Program, levels: tuple
) -> PyTree:
    if all(own is None for own in axes):
        return _in_thread_p.bind(*operands, program=program, levels=levels), [None] * len(
            program.summed
        )
    operands = [
        x if own is None else jnp.moveaxis(x, own, 0) for x, own in zip(operands, axes, strict=True)
    ]
    out_axes = [None if own and not levels else 0 for own in program.summed]
    levels = *levels, _Level(axis.size, tuple(own is not None for own in axes))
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


def _lower_note(_: object, x: object, *, path: Path) -> PyTree:
    _note(path)
    return [x]


_note_p = Primitive("adjoint_note_path")
_note_p.def_impl(lambda x, path: x)
_note_p.def_abstract_eval(lambda x, path: x)
batching.defvectorized(_note_p)
mlir.register_lowering(_note_p, _lower_note)
