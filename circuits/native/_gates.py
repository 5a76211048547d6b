"""Gates on the kernel, as two primitives. Their own derivatives come from the XLA back end."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from .. import _xla
from .._backend import Backend
from .._blocks import Blocks
from .._memory import check_fits
from .._primitive import batch_sizes, define_primitive, fold_batch, like, over_samples
from ._encoding import encode
from ._tiling import plan_tiles


@dataclasses.dataclass(frozen=True)
class _Call:
    backend: Backend
    blocks: Blocks
    from_zero: bool
    trained: bytes = dataclasses.field(default=b"", repr=False)
    to_start: bool = True

    def attributes(self, dtype: np.dtype) -> dict[str, Any]:
        width = self.backend.vector_bytes
        stages = plan_tiles(self.blocks, dtype.itemsize, width, self.from_zero)
        words = encode(self.blocks, stages, self.trained, self.to_start)
        return {"vector_bytes": np.int64(width), "words": words}


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _forward_shapes(entries: Any, *state: Any, call: _Call) -> Any:
    samples = (state or [entries])[0].shape[0]
    return like((samples, 2**call.blocks.qubits), entries.dtype, entries, *state)


def _forward_on_cpu(entries: jax.Array, *state: jax.Array, call: _Call) -> Any:
    result = _shape_of(_forward_shapes(*map(jax.typeof, (entries, *state)), call=call))
    handler = jax.ffi.ffi_call(
        "adjoint_forward", result, input_output_aliases={1: 0} if state else {}
    )
    return handler(entries, *state, **call.attributes(entries.dtype))


def _forward_on_xla(entries: jax.Array, *state: jax.Array, call: _Call) -> jax.Array:
    return over_samples(lambda e, y=None: _xla.forward(call.blocks, e, y), entries, *state)


def _forward_batch(operands: Sequence[jax.Array], axes: Sequence[Any], *, call: _Call) -> Any:
    size, samples = batch_sizes(operands, axes)
    check_fits(call.blocks.qubits, operands[0].dtype, size * samples, "A batch of states")
    folded = [
        fold_batch(operand, axis, size, samples, shared=place == 0)
        for place, (operand, axis) in enumerate(zip(operands, axes, strict=True))
    ]
    state = _forward_p.bind(*folded, call=call)
    return state.reshape(size, samples, state.shape[1]), 0


def _backward_shapes(entries: Any, state: Any, costates: Any, *, call: _Call) -> list[Any]:
    shapes = state.shape, costates.shape, (*costates.shape[:2], entries.shape[1])
    return [like(shape, state.dtype, entries, state, costates) for shape in shapes]


def _backward_on_cpu(*operands: jax.Array, call: _Call) -> Any:
    results = [_shape_of(a) for a in _backward_shapes(*map(jax.typeof, operands), call=call)]
    handler = jax.ffi.ffi_call("adjoint_backward", results, input_output_aliases={1: 0, 2: 1})
    return handler(*operands, **call.attributes(operands[0].dtype))


def _backward_on_xla(*operands: jax.Array, call: _Call) -> Any:
    one = functools.partial(_xla.backward, call.blocks, call.trained, call.to_start)
    return over_samples(jax.vmap(one, (None, None, 0), (None, 0, 0)), *operands)


def _backward_batch(operands: Sequence[jax.Array], axes: Sequence[Any], *, call: _Call) -> Any:
    size, samples = batch_sizes(operands, axes)
    entries, state, costates = operands
    if axes[0] is None and axes[1] is None:
        # Many costates for one state, as in a Jacobian: they share the undoing of that state.
        costates = jnp.moveaxis(costates, axes[2], 1)
        count = costates.shape[2]
        merged = costates.reshape(samples, size * count, state.shape[1])
        state, *bars = _backward_p.bind(entries, state, merged, call=call)
        return [state, *(b.reshape(samples, size, count, b.shape[2]) for b in bars)], [None, 1, 1]
    folded = [
        fold_batch(operand, axis, size, samples, shared=place == 0)
        for place, (operand, axis) in enumerate(zip(operands, axes, strict=True))
    ]
    results = _backward_p.bind(*folded, call=call)
    return [result.reshape(size, samples, *result.shape[1:]) for result in results], [0, 0, 0]


def _define(name: str, on_xla: Callable[..., Any], **rules: Any) -> Any:
    def elsewhere(*operands: jax.Array, call: _Call) -> Any:
        call.backend.require_cpu()
        return on_xla(*operands, call=call)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
        filled = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(on_xla, call=call), tuple(primals), filled)

    primitive = define_primitive(name, elsewhere=elsewhere, **rules)
    ad.primitive_jvps[primitive] = jvp
    return primitive


_forward_p = _define(
    "adjoint_gates",
    _forward_on_xla,
    shapes=_forward_shapes,
    on_cpu=_forward_on_cpu,
    batch=_forward_batch,
)
_backward_p = _define(
    "adjoint_gates_reversed",
    _backward_on_xla,
    shapes=_backward_shapes,
    on_cpu=_backward_on_cpu,
    batch=_backward_batch,
    multiple_results=True,
)


def forward(
    backend: Backend, blocks: Blocks, entries: jax.Array, state: jax.Array | None
) -> jax.Array:
    """The state after the blocks. `None` stands for |0...0>."""
    start = [] if state is None else [state[None]]
    return _forward_p.bind(entries[None], *start, call=_Call(backend, blocks, state is None))[0]


def backward(
    backend: Backend,
    from_zero: bool,
    blocks: Blocks,
    trained: bytes,
    to_start: bool,
    entries: jax.Array,
    state: jax.Array,
    costate: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """As `_xla.backward`. `from_zero` says that `forward` started from |0...0>."""
    call = _Call(backend, blocks, from_zero, trained, to_start)
    state, costates, bars = _backward_p.bind(
        entries[None], state[None], costate[None, None], call=call
    )
    return state[0], costates[0, 0], bars[0, 0]
