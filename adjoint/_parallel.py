"""Splits independent work over a mesh: the samples of a batch, or the rows of a Jacobian."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ._trees import PyTree


def shard(fn: Callable[..., PyTree], mesh: Mesh, in_specs: PyTree, out_specs: PyTree) -> PyTree:
    """`jax.shard_map`, for specs that split a leading axis over all of the mesh or not at all.

    It makes no checks on what varies between devices. Each device's cotangents are then its own
    share, and the transpose of `shard_map` adds those of the inputs that all devices hold.
    """
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return lambda *args: mapped(*_place(mesh, args, in_specs))


def _place(mesh: Mesh, tree: PyTree, specs: PyTree) -> PyTree:
    """`shard_map` moves arrays along Auto axes by itself, but not along Explicit ones."""
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    if not (explicit := tuple(axis for axis, kind in kinds if kind == AxisType.Explicit)):
        return tree

    def move(spec: PartitionSpec, part: PyTree) -> PyTree:
        target = PartitionSpec(explicit) if len(spec) else spec
        return jax.reshard(part, NamedSharding(mesh, target))

    return jax.tree.map(move, specs, tree, is_leaf=lambda x: isinstance(x, PartitionSpec))


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(f"mesh={mesh!r} is not a mesh of devices. Make one with jax.make_mesh.")


def batch_over_devices(fn: Callable[..., PyTree], mesh: Mesh) -> Callable[..., PyTree]:
    """Split a batch among the devices of `mesh`, and run `fn` on each device's share.

    `fn(share, *shared)` takes a part of the batch, and further arguments that every device gets
    whole. The first axis of each array in `share`, and in the result, is the batch axis, as for a
    function from `jax.vmap` or for `solve(batch=True)`. The returned function takes the whole batch
    in place of `share`. Gradients with respect to `shared` are summed over the devices.
    """
    check_mesh(mesh)
    split = PartitionSpec(mesh.axis_names)

    @functools.wraps(fn)
    def over_devices(batch: PyTree, *shared: PyTree) -> PyTree:
        shapes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
        if len(shapes) != 1 or shapes == {()} or min(shapes)[0] % mesh.size:
            raise ValueError(
                f"The batch's arrays lead with the axes {sorted(shapes)}. Give them one length "
                f"that the mesh's {mesh.size} devices divide."
            )
        arrays, rest = eqx.partition(shared, eqx.is_array)

        def on_device(share: PyTree, arrays: PyTree) -> PyTree:
            return fn(share, *eqx.combine(arrays, rest))

        return shard(on_device, mesh, (split, PartitionSpec()), split)(batch, arrays)

    return over_devices


def jacobian_over_devices(fn: Callable[..., PyTree], mesh: Mesh) -> Callable[..., PyTree]:
    """Like `jax.jacrev(fn)`, but the devices of `mesh` each compute some of the rows.

    `fn` must return real arrays. Each device runs `fn` forward once, and then backward for its own
    rows.
    """
    check_mesh(mesh)

    @functools.wraps(fn)
    def jacobian(parameters: PyTree, *args: PyTree) -> PyTree:
        arrays, rest = eqx.partition(args, eqx.is_array)

        def on_device(parameters: PyTree, arrays: PyTree) -> PyTree:
            output, pull_back = jax.vjp(lambda p: fn(p, *eqx.combine(arrays, rest)), parameters)
            leaves, structure = jax.tree.flatten(output)
            if wrong := [x.dtype for x in leaves if not jnp.issubdtype(x.dtype, jnp.floating)]:
                raise TypeError(f"The function returned {wrong[0]}. Return real arrays only.")
            flat, unravel = ravel_pytree(output)
            share = math.ceil(flat.size / mesh.size)
            own = share * jax.lax.axis_index(mesh.axis_names) + jnp.arange(share)
            (rows,) = jax.vmap(lambda unit: pull_back(unravel(unit)))(
                jax.nn.one_hot(own, flat.size, dtype=flat.dtype)
            )
            rows = jax.lax.all_gather(rows, mesh.axis_names, tiled=True)
            blocks, start = [], 0
            for leaf in leaves:
                blocks.append(_rows_of(rows, start, leaf.shape))
                start += leaf.size
            return jax.tree.unflatten(structure, blocks)

        whole = PartitionSpec()
        return shard(on_device, mesh, (whole, whole), whole)(parameters, arrays)

    return jacobian


def _rows_of(rows: PyTree, start: int, shape: tuple[int, ...]) -> PyTree:
    end = start + math.prod(shape)
    return jax.tree.map(lambda x: x[start:end].reshape(shape + x.shape[1:]), rows)
