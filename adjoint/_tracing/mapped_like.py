"""Keeps a function and its custom derivative in agreement about what a `vmap` maps.

JAX batches the two apart, and takes it for granted that they map the same results along the same
axis. If a result ignores a mapped input but its tangent does not, the shapes no longer fit.
"""

import equinox as eqx
import jax
import jax.numpy as jnp

from .._trees import PyTree


@jax.custom_batching.custom_vmap
def _marker(inputs: list[jax.Array]) -> jax.Array:
    """True, and mapped by every `vmap` that maps one of the inputs."""
    return jnp.bool_(True)


@_marker.def_vmap
def _marker_rule(size: int, batched: PyTree, inputs: list[jax.Array]) -> tuple[jax.Array, bool]:
    return jax.lax.broadcast(_marker(inputs), (size,)), True


def mapped_like(results: PyTree, inputs: PyTree) -> PyTree:
    """`results`, with each inexact array mapped by every `vmap` that maps one of the inputs."""
    traced = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.core.Tracer)]
    if not traced:
        return results
    marker = _marker(jax.lax.stop_gradient(traced))
    # XLA drops a choice between an array and itself.
    return jax.tree.map(
        lambda x: jax.lax.select(marker, x, x) if eqx.is_inexact_array(x) else x, results
    )
