"""Vector-Jacobian products of one sample, with the parameters' part summed over a batch.

Plain `vmap` would build one parameter cotangent for each sample. Summing inside the product
turns those outer products into a single matrix product.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.loops import mapped_throughout, select
from adjoint._trees import PyTree

Apply = Callable[[PyTree, PyTree, PyTree], jax.Array]
"""`(function, inputs, constants) -> output`."""


def pull(
    apply: Apply, fn: PyTree, mask: PyTree, inputs: PyTree, constants: PyTree, bar: PyTree
) -> PyTree:
    """The output, the cotangent of the leaves of `fn` that `mask` picks, and that of `inputs`.
    If `bar` is a list, so is each cotangent, and they share one evaluation."""
    chosen, rest = eqx.partition(fn, mask)
    output, vjp = jax.vjp(lambda c, x: apply(eqx.combine(c, rest), x, constants), chosen, inputs)
    if isinstance(bar, list):
        return output, *map(list, zip(*map(vjp, bar), strict=True))
    return output, *vjp(bar)


def pull_if(
    live: jax.Array, summed: bool, apply: Apply, fn: PyTree, mask: PyTree, *sample: PyTree
) -> tuple[PyTree, PyTree]:
    """The two cotangents of `pull`, or zeros if not `live`, whatever the inputs hold.

    If `summed`, the caller's innermost `vmap` is over samples, and the first cotangent is their
    total, except at the leaves of `fn` that it maps.
    """

    def one(live: jax.Array, fn: PyTree, *sample: PyTree) -> PyTree:
        return _zero_unless(live, pull(apply, fn, mask, *sample)[1:])

    if not summed:
        return one(live, fn, *sample)

    def rule(size: int, batched: PyTree, live: jax.Array, fn: PyTree, *sample: PyTree) -> PyTree:
        flags = batched[0], tuple(batched[2:])
        live, (inputs, constants, bar) = mapped_throughout(size, flags, (live, sample))
        # A zero cotangent does not stop a NaN, so idle samples borrow the inputs of a live one.
        donor = jnp.arange(size) == jnp.argmax(live)

        def lend(x: jax.Array) -> jax.Array:
            lent = jnp.sum(_zero_unless(donor, x), axis=0, keepdims=True, dtype=x.dtype)
            return select(leading(live, x), x, lent)

        inputs, constants = jax.tree.map(lend, (inputs, constants))
        axes = jax.tree.map(lambda own: 0 if own else None, batched[1])
        _, fn_bar, inputs_bar = pull(
            jax.vmap(apply, (axes, 0, 0)), fn, mask, inputs, constants, _zero_unless(live, bar)
        )
        is_own = eqx.filter(batched[1], mask)
        is_own = [is_own] * len(bar) if isinstance(bar, list) else is_own
        own_bar, shared_bar = eqx.partition(fn_bar, is_own)
        fn_bar = eqx.combine(_zero_unless(live, own_bar), _zero_unless(jnp.any(live), shared_bar))
        mapped = is_own, jax.tree.map(lambda _: True, inputs_bar)
        return (fn_bar, _zero_unless(live, inputs_bar)), mapped

    batchable = jax.custom_batching.custom_vmap(one)
    batchable.def_vmap(rule)
    return batchable(live, fn, *sample)


def leading(flags: jax.Array, x: jax.Array) -> jax.Array:
    """`flags`, shaped to broadcast from the leading axes of `x`."""
    return flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim))


def _zero_unless(live: jax.Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: select(leading(live, x), x, 0), tree)


def zeros_for(fn: PyTree, mask: PyTree) -> PyTree:
    """A running sum for the leaves of `fn` that `mask` picks, in single precision at least."""
    return jax.tree.map(
        lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32)), eqx.filter(fn, mask)
    )


def accumulate(total: PyTree, part: PyTree, weight: jax.Array | None = None) -> PyTree:
    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        b = b.astype(a.dtype)
        return a + (b if weight is None else weight.astype(a.dtype) * b)

    return jax.tree.map(add, total, part)
