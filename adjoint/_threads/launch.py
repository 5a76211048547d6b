"""Translates one sample's program, and calls the kernel on all the samples."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from .._translate import Kernel, Untranslatable, stablehlo_of, translate
from .._trees import PyTree
from .paths import Job
from .targets import TARGETS, handler_for

_MOST_WORKSPACE_BYTES, _MOST_BYTES_IN_ALL = 1 << 20, 1 << 30
_MOST_SUMMED = 4096


class Level(NamedTuple):
    """A `vmap`."""

    size: int
    mapped: tuple[bool, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    traced: ClosedJaxpr
    summed: tuple[bool, ...]
    job: Job
    x64: bool
    _kernels: dict[tuple[bool, ...], Kernel] = dataclasses.field(default_factory=dict)

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        with jax.enable_x64(self.x64):
            return jaxpr_as_fun(self.traced)(*operands)

    def kernel(self, mapped: tuple[bool, ...]) -> Kernel:
        """It is kept, since each `jit` that holds this program lowers it again."""
        if mapped not in self._kernels:
            self._kernels[mapped] = self._translated(mapped)
        return self._kernels[mapped]

    def _translated(self, mapped: tuple[bool, ...]) -> Kernel:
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


def _by_kernel(
    *operands: jax.Array, program: Program, levels: Sequence[Level], call: Callable[..., PyTree]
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


def launch_of(platform: str, program: Program, levels: Sequence[Level]) -> tuple[Callable, str]:
    """A function of the operands, and what it does."""
    target, job, sizes = TARGETS[platform], program.job, [level.size for level in reversed(levels)]
    count = len(program.traced.in_avals)
    if not target.is_here():
        raise Untranslatable(f"is compiled for {target.name}, which this machine lacks")
    kernel = program.kernel(tuple(any(x.mapped[k] for x in levels) for k in range(count)))
    target.admit(job.trial, job.insisted)
    samples, room = math.prod(sizes), max(kernel.workspace_bytes, 16)
    slots = min(samples, target.most_slots, _MOST_BYTES_IN_ALL // room)
    results = [jax.ShapeDtypeStruct((*sizes, *x.shape), x.dtype) for x in program.traced.out_avals]
    results.append(jax.ShapeDtypeStruct((slots, room), np.uint8))
    given = {"key": target.load(kernel), "samples": samples, "slots": slots}
    call: Callable[..., PyTree] = jax.ffi.ffi_call(handler_for(platform), results)
    detail = (
        f"One kernel of {kernel.lines} lines on {target.name}, for {samples} sample"
        f"{'s' * (samples > 1)}. Each thread has a workspace of {kernel.workspace_bytes} bytes."
    )
    call = functools.partial(call, **{name: np.int64(x) for name, x in given.items()})
    return functools.partial(_by_kernel, program=program, levels=levels, call=call), detail
