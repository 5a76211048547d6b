"""Runs a circuit on autograd's, PyTorch's or JAX's arrays, so that each can differentiate it."""

import sys
from collections.abc import Callable, Sequence

import autograd
import jax
import numpy as np
from autograd.extend import Box, defvjp_argnums, primitive
from autograd.tracer import getval
from pennylane.typing import TensorLike

from adjoint._bridge.call import Call

from ..._base.arrays import is_traced, stacked
from .template import Template

Pullback = Callable[[TensorLike], list[TensorLike]]


def _is_tensor(value: TensorLike) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_opaque(value: TensorLike) -> bool:
    """Whether its numbers are out of reach, inside one of JAX's or PyTorch's transforms."""
    if _is_tensor(value):
        return sys.modules["torch"].func.debug_unwrap(value) is not value
    return is_traced(value)


def is_trained(value: TensorLike) -> bool:
    """Whether a framework is following it, so that it cannot be turned into plain numbers."""
    return isinstance(value, Box) or is_opaque(value) or (_is_tensor(value) and value.requires_grad)


def as_known(value: TensorLike) -> np.ndarray:
    return value.numpy(force=True) if _is_tensor(value) else np.asarray(getval(value))


def stack(values: Sequence[TensorLike]) -> TensorLike:
    """Along a new last axis."""
    trained: TensorLike = next(filter(is_trained, values), None)
    if isinstance(trained, Box):
        return _autograd_stack(*values)
    if is_traced(trained):
        return stacked(values)
    if trained is None:
        return np.moveaxis(np.array([as_known(value) for value in values]) * 1.0, 0, -1)
    torch = sys.modules["torch"]
    tensors = [
        value if is_trained(value) else torch.tensor(as_known(value), device=trained.device)
        for value in values
    ]
    return torch.stack(tensors, dim=-1)


def run(
    template: Template, arrays: Sequence[TensorLike], framework: str, double: bool
) -> list[TensorLike]:
    """The template's results. Under JAX, its x64 setting caps the precision."""
    arrays = [
        _with_precision(array, double, is_angles=index in template.angle_arrays)
        for index, array in enumerate(arrays)
    ]
    # A tape does not list every value that may be trained, such as the exponent of a power.
    # And a pulse holds JAX's arrays, for which PennyLane names JAX, whatever trains the rest.
    if any(map(is_traced, arrays)) or (framework == "jax" and not any(map(is_trained, arrays))):
        results = template(arrays) if template.compiles_itself else _run_in_jax(template, arrays)
    elif framework == "torch" or any(map(_is_tensor, arrays)):
        from adjoint._bridge.torch_function import run as run_in_torch

        results = run_in_torch(template, (arrays,), {})
    else:
        wanted = [isinstance(array, Box) for array in arrays]
        call = Call(template, [as_known(array) for array in arrays], wanted, x64=double)
        boxes = [array for array in arrays if isinstance(array, Box)]
        results = (
            list(_autograd_results(call, *boxes)) if boxes else jax.tree.map(np.array, call.result)
        )
    _explain_failure(template, arrays, results, double)
    return results


_run_in_jax = jax.jit(Template.__call__, static_argnums=0)


def _with_precision(array: TensorLike, double: bool, is_angles: bool) -> TensorLike:
    """Angles set the circuit's precision. Other arrays keep theirs, which sets their tolerance."""
    name = str(array.dtype).removeprefix("torch.")
    if double:
        target = "float64" if is_angles and not name.startswith("complex") else name
    else:
        target = {"float64": "float32", "complex128": "complex64"}.get(name, name)
    if target == name:
        return array
    if _is_tensor(array):
        return array.to(getattr(sys.modules["torch"], target))
    return array.astype(jax.dtypes.canonicalize_dtype(target) if is_traced(array) else target)


def _explain_failure(
    template: Template, arrays: Sequence[TensorLike], results: list[TensorLike], double: bool
) -> None:
    """Compiled, bad input gives NaN or a sample of -1. Run on known numbers, it says why."""
    leaves = jax.tree.leaves(results)
    if not leaves or any(map(is_opaque, [*arrays, *leaves])):
        return
    first = as_known(leaves[0])
    failed = first < 0 if first.dtype.kind == "i" else np.isnan(first)
    if failed.any():
        row = np.argwhere(failed)[0][0] if template.batched else ()
        known = [as_known(a)[row if i in template.batched else ...] for i, a in enumerate(arrays)]
        with jax.enable_x64(double):
            template.unbatched(known)


# Autograd shares JAX's complex convention. Its own `stack` pulls back in quadratic time.
@primitive
def _autograd_stack(*values: TensorLike) -> np.ndarray:
    return np.moveaxis(np.array([np.asarray(value) for value in values]), 0, -1)


@primitive
def _autograd_results(call: Call, *inputs: TensorLike) -> tuple[np.ndarray, ...]:
    return tuple(map(np.array, call.result))


@primitive
def _autograd_gradient(call: Call, count: int, *arrays: TensorLike) -> tuple[np.ndarray, ...]:
    """A function of `count` inputs, and then of the results' cotangents."""
    return tuple(map(np.array, call.gradient(_like(arrays[count:], call.result))))


@primitive
def _autograd_second_gradient(
    call: Call, count: int, *arrays: TensorLike
) -> tuple[np.ndarray, ...]:
    """As `_autograd_gradient`, with that one's cotangents last. It has no derivative."""
    cotangents, directions = _like(arrays[count:-count], call.result), arrays[-count:]
    found = call.second_gradient(cotangents, _like(directions, arrays[:count]))
    return tuple(map(np.array, found))


def _like(cotangents: Sequence[TensorLike], values: Sequence[TensorLike]) -> list[np.ndarray]:
    pairs = zip(map(np.asarray, cotangents), values, strict=True)
    return [(c if value.dtype.kind == "c" else c.real).astype(value.dtype) for c, value in pairs]


def _stack_rule(
    argnums: Sequence[int], _: object, args: Sequence[TensorLike], __: object
) -> Pullback:
    def pullback(cotangent: TensorLike) -> list[TensorLike]:
        real = autograd.numpy.real(cotangent)
        return [(cotangent if np.iscomplexobj(getval(args[i])) else real)[..., i] for i in argnums]

    return pullback


def _results_rule(
    argnums: Sequence[int], _: object, args: Sequence[TensorLike], __: object
) -> Pullback:
    def pullback(cotangents: Sequence[TensorLike]) -> list[TensorLike]:
        call, *inputs = args
        found = _autograd_gradient(call, len(inputs), *inputs, *cotangents)
        return [found[index - 1] for index in argnums]

    return pullback


def _gradient_rule(
    argnums: Sequence[int], _: object, args: Sequence[TensorLike], __: object
) -> Pullback:
    def pullback(cotangents: Sequence[TensorLike]) -> list[TensorLike]:
        found = _autograd_second_gradient(*args, *cotangents)
        return [found[index - 2] for index in argnums]

    return pullback


defvjp_argnums(_autograd_stack, _stack_rule)
defvjp_argnums(_autograd_results, _results_rule)
defvjp_argnums(_autograd_gradient, _gradient_rule)
