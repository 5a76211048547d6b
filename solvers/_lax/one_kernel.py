"""A hint to XLA:CPU to compile a whole pass of a small system as one kernel.

Such a pass is hundreds of tiny operations, and scheduling them costs more than running them. The
hint is undocumented, and XLA aborts on an operation that it cannot put in such a kernel. So it is
given only for the versions and operations that it was tried on. Only speed depends on it.

JAX 0.12.2 declines the hint where a loop has independent operations on long arrays, as with a long
table of jumps. `TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_VMODULE=thunk_emitter=5` prints each such decision.
"""

import re
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from adjoint._tracing.barrier import barrier
from adjoint._tracing.jaxpr_key import ComparableJaxpr
from adjoint._trees import PyTree

from .tuning import tuning

_VERSION = jax.__version_info__[:2]
_TRIED_VERSIONS = (0, 10), (0, 11), (0, 12)

_TRIED_OPERATIONS = """
    abs add add_any and argmax argmin bitcast_convert_type broadcast_in_dim ceil clamp clz complex
    concatenate cond convert_element_type copy cos custom_jvp_call custom_vmap_call div
    dynamic_slice dynamic_update_slice eq exp expm1 floor gather ge gt imag integer_pow iota
    is_finite jit le le_to log log1p logistic lt lt_to max min mul ne neg not one_minus_square
    optimization_barrier or pad pow real reduce_and reduce_max reduce_min reduce_or reduce_sum rem
    reshape rev round rsqrt scan select_n shift_left shift_right_logical sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh transpose unstack while xor
"""


def _can_be_hinted() -> bool:
    return (
        _VERSION in _TRIED_VERSIONS
        and jax.default_backend() == "cpu"
        and jax.device_count() == 1
        and jax.sharding.get_abstract_mesh().empty
    )


def _is_bisection(eqn: JaxprEqn) -> bool:
    """From JAX 0.12, `searchsorted` stays one operation until it is lowered to a loop."""
    words = re.split(r"[][ ]", repr(eqn.params.get("_prim")))
    return words[0] == "SearchSorted" and "method=scan" in words


def _fits(program: ComparableJaxpr) -> bool:
    tried = set(_TRIED_OPERATIONS.split())
    return all(
        (eqn.primitive.name in tried or _is_bisection(eqn))
        and not (
            eqn.primitive.name.startswith(("reduce", "arg"))
            and eqn.invars[0].aval.size > tuning().largest_reduction
            and eqn.invars[0].aval.dtype != bool
        )
        for eqn in program.equations()
    )


def in_one_kernel(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, in one kernel if that is safe. It must return only arrays, the first of them
    not an input."""
    if not _can_be_hinted():
        return fn(*args)
    arrays, rest = eqx.partition(args, eqx.is_array)
    plain = jax.jit(lambda arrays: fn(*eqx.combine(arrays, rest)))
    if not _fits(ComparableJaxpr(plain.trace(arrays).jaxpr.jaxpr)):
        return plain(arrays)
    any_input_may_idle = _VERSION > (0, 11)
    kernel = plain if any_input_may_idle else jax.jit(lambda x: _using_all(x, plain(x)))

    def hinted(arrays: PyTree) -> PyTree:
        # XLA would copy a constant into the kernel, and leave that input unused after all.
        arrays = arrays if any_input_may_idle else barrier(arrays)
        # The hint lands on whatever produced the value, so it goes on one that `fn` computes.
        (first, *others), structure = jax.tree.flatten(kernel(arrays))
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(structure, [first, *others])

    call = jax.custom_batching.custom_vmap(
        lambda arrays: jax.lax.platform_dependent(arrays, cpu=hinted, default=plain)
    )

    @call.def_vmap
    def without_hint(size: int, batched: PyTree, arrays: PyTree) -> tuple[PyTree, PyTree]:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        result = jax.vmap(plain, axes)(arrays)
        return result, jax.tree.map(lambda _: True, result)

    return call(arrays)


def _using_all(inputs: PyTree, outputs: PyTree) -> PyTree:
    """`outputs`, seemingly dependent on every input: before JAX 0.12 an unused one aborts."""
    firsts = [x.ravel()[0].real.astype(jnp.float32) for x in jax.tree.leaves(inputs) if x.size]
    total = sum(firsts)
    never = (total > 1) & (total < 0)
    return jax.tree.map(lambda x: jnp.where(never, (x == 0).astype(x.dtype), x), outputs)
