"""Tensors as JAX arrays, and back."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import ArrayLike

Tensors = Sequence[torch.Tensor]


def needs_x64(array: torch.Tensor | ArrayLike) -> bool:
    """PyTorch's integers are 64-bit by default, so only those that need the room count."""
    if isinstance(array, int | float | complex) and not isinstance(array, np.generic):
        return False
    if getattr(array, "weak_type", False):
        return False
    name = str(array.dtype).removeprefix("torch.")
    if name == "int64" and 0 not in array.shape:
        return not -(2**31) <= int(array.min()) <= int(array.max()) < 2**31
    return name in ("float64", "complex128", "uint64")


def to_jax(array: torch.Tensor | ArrayLike) -> ArrayLike:
    """A copy, since JAX may keep it for the backward pass while PyTorch changes the original."""
    if not isinstance(array, torch.Tensor):
        return array
    copy = array.detach().clone(memory_format=torch.contiguous_format)
    with torch.cuda.device_of(copy):  # PyTorch exports a CUDA tensor only from the current device
        return jnp.from_dlpack(copy.resolve_conj().resolve_neg())


def to_torch(array: jax.Array, device: torch.device) -> torch.Tensor:
    """A copy, since PyTorch may write to it and JAX's arrays must never change."""
    return torch.from_dlpack(array).to(device, copy=True)


def device_of(values: Sequence[object]) -> torch.device:
    """Where their results belong. JAX puts one that depends on no tensor on its own default."""
    tensor = next((one for one in values if isinstance(one, torch.Tensor)), None)
    return torch.get_default_device() if tensor is None else tensor.device


def is_inexact_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def is_transformed(value: object) -> bool:
    """Whether it is a tensor inside one of `torch.func`'s transforms."""
    return isinstance(value, torch.Tensor) and torch.func.debug_unwrap(value) is not value


def is_vectorized(tensor: torch.Tensor) -> bool:
    """Whether it stands for many rows, under `vectorize=True` or `is_grads_batched=True`."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return not is_transformed(tensor)
    return False


# Those options use an older vmap, with no hook for a `Function`. But it loops over the rows of any
# operator that it does not know, so this one can take rows out of a batch and put others in.
_row_functions: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {}
torch.library.define("adjoint::map_rows", "(Tensor batch, int function) -> Tensor")
torch.library.impl(
    "adjoint::map_rows", "CompositeExplicitAutograd", lambda row, key: _row_functions[key](row)
)


@torch.no_grad()
def _map_rows(fn: Callable[[torch.Tensor], torch.Tensor], batch: torch.Tensor) -> torch.Tensor:
    _row_functions[id(fn)] = fn
    try:
        return torch.ops.adjoint.map_rows(batch, id(fn))
    finally:
        del _row_functions[id(fn)]


def row_by_row(fn: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
    """`fn(tensors)`, where some of them may be vectorized. Then the results have no graph."""
    batch = next(filter(is_vectorized, tensors), None)
    if batch is None:
        return fn(tensors)

    def taken_out(tensor: torch.Tensor) -> list[torch.Tensor]:
        rows: list[torch.Tensor] = []

        def keep(row: torch.Tensor) -> torch.Tensor:
            rows.append(row)
            return row.new_zeros(())

        _map_rows(keep, tensor)
        return rows

    def put_in(rows: Tensors) -> torch.Tensor:
        rest = iter(rows)
        return _map_rows(lambda _: next(rest), batch)

    count = len(taken_out(batch))
    columns = [taken_out(one) if is_vectorized(one) else [one] * count for one in tensors]
    results = [fn(row) for row in zip(*columns, strict=True)]
    return [put_in(rows) for rows in zip(*results, strict=True)]
