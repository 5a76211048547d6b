"""Two JAX primitives: one applies a run of gates, and the other undoes it for the gradient.

The tangent of each is the same primitive on twice as many arrays: the values, and then their
tangents. Such a list is called a jet (see `Kernel.forward_tangents`), and `call.parts` is its
length. The primitives need no transpose, since the engine only takes their tangents, and it does so
before any `vmap`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from adjoint._trees import PyTree

from .._base.arrays import count_samples
from .._base.indexing import qubits_of
from .._kernel.interface import Arrays, GateSpec, Kernel, PaddedPlan
from .backend import Backend, Load
from .choices import Choices, Chosen, for_channels
from .plans import NO_PLAN, PackedPlans, PlanIndex, for_tangents
from .primitive import Axes, define_primitive, fold_batch, like, one_row

_Shape = tuple[int, ...]
Gates = GateSpec | PackedPlans | Chosen


@dataclasses.dataclass(frozen=True)
class _Call:
    backend: Backend = dataclasses.field(repr=False)
    qubits: int
    gates: GateSpec | PlanIndex | Choices = dataclasses.field(repr=False)
    to_start: bool = False
    parts: int = 1

    def jets(self, arrays: Sequence[PyTree]) -> list[Sequence[PyTree]]:
        return [arrays[i : i + self.parts] for i in range(0, len(arrays), self.parts)]

    def run(
        self,
        kernel: Kernel,
        plans: jax.Array,
        call: Callable[[Kernel, GateSpec | PaddedPlan], Arrays],
    ) -> Arrays:
        """`call`, with a kernel that can do it, and the gates in that kernel's form."""
        kernel = kernel if self.parts == 1 else for_tangents(kernel)
        if isinstance(self.gates, Choices):
            kernel = for_channels(kernel)
            return self.gates.run(kernel, plans[0], functools.partial(call, kernel))
        if isinstance(self.gates, PlanIndex):
            return call(kernel, self.gates.read(kernel, plans))
        return call(kernel, self.gates)

    def check_fits(
        self, entries: ShapedArray, states: Sequence[_Shape], costates: Sequence[_Shape] = ()
    ) -> None:
        """Every batch, Jacobian and tangent comes by here, with the shapes that it will run at."""
        samples = states[0][0]
        counts = [sum(map(math.prod, shapes)) >> self.qubits for shapes in (states, costates)]
        load = Load(
            self.qubits,
            entries.dtype,
            states=counts[0],
            costates=counts[1],
            samples=samples,
            shared=entries.shape[0] == 1 and not costates,
            order=self.parts.bit_length() - 1,
            entries=entries.shape[1],
            blocks=self.gates.blocks if isinstance(self.gates, GateSpec) else None,
            has_channels=isinstance(self.gates, Choices),
        )
        if samples > 1:
            purpose = f"A batch of {'gradients' if costates else 'states'}"
        else:
            purpose = "A derivative of this circuit" if costates or load.order else "This circuit"
        self.backend.check_fits(load, purpose)


def _forward_shapes(_: ShapedArray, *operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    entries, size = operands[: call.parts], 2**call.qubits
    counts = [own.shape[1] // entries[0].shape[1] if own.shape[1] else 1 for own in entries]
    shapes = [(count_samples(*operands), count * size) for count in counts]
    call.check_fits(entries[0], shapes)
    return [like(shape, entries[0].dtype, *operands) for shape in shapes]


def _forward(kernel: Kernel, plans: jax.Array, *operands: jax.Array, call: _Call) -> Arrays:
    def forward(kernel: Kernel, gates: GateSpec | PaddedPlan) -> Arrays:
        if call.parts == 1:
            return [kernel.forward(gates, *operands)]
        return kernel.forward_tangents(gates, operands[: call.parts], operands[call.parts :])

    return call.run(kernel, plans, forward)


def _forward_batch(
    plans: jax.Array, operands: Arrays, axes: Axes, *, call: _Call
) -> tuple[Arrays, Axes]:
    entries = operands[0]
    if call.parts == 2 and all(axis is None for axis in axes[::2]) and entries.shape[1]:
        pairs = zip(operands, axes, strict=True)
        stacks = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        if all(x.shape[1] == 1 for x in stacks) and stacks[1].shape[2] == entries.shape[1]:
            return _in_directions(plans, [x[:, 0] for x in stacks], call), [None, 0]
    size, samples, folded = fold_batch(operands, axes, shared=call.parts)
    states = _forward_p.bind(plans, *folded, call=call)
    return [x.reshape(size, samples, x.shape[1]) for x in states], [0] * call.parts


def _in_directions(plans: jax.Array, operands: Arrays, call: _Call) -> Arrays:
    """Many tangents of one state, as in a Jacobian. Those that fit a cache together share it."""
    size, most = count_samples(*operands), 8 if call.qubits <= 12 else 3
    group = (
        min(range(most, most // 2, -1), key=lambda n: -size % n) if size > most else max(size, 1)
    )
    samples, grouped = -(-size // group), []
    for place, (value, dots) in enumerate(call.jets(operands)):
        width = value.shape[1]
        dots = jnp.pad(jnp.broadcast_to(dots, (size, width)), [(0, -size % group), (0, 0)])
        value = jnp.broadcast_to(value, (samples, width)) if place else value
        grouped += [value, dots.reshape(samples, group * width)]
    states, dots = _forward_p.bind(plans, *grouped, call=call)
    return [states[:1], dots.reshape(samples * group, 1, states.shape[1])[:size]]


def _backward_shapes(_: ShapedArray, *operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    entries, state, costates = operands[:: call.parts]
    call.check_fits(entries, [state.shape] * call.parts, [costates.shape] * call.parts)
    count = costates.shape[1] // state.shape[1]
    shapes = state.shape, costates.shape, (state.shape[0], count, entries.shape[1])
    return [like(shape, state.dtype, *operands) for shape in shapes for _ in range(call.parts)]


def _backward(kernel: Kernel, plans: jax.Array, *operands: jax.Array, call: _Call) -> Arrays:
    def backward(kernel: Kernel, gates: GateSpec | PaddedPlan) -> Arrays:
        if call.parts == 1:
            return kernel.backward(gates, call.to_start, *operands)
        return kernel.backward_tangents(gates, call.to_start, *call.jets(operands))

    return call.run(kernel, plans, backward)


def _backward_batch(
    plans: jax.Array, operands: Arrays, axes: Axes, *, call: _Call
) -> tuple[Arrays, Axes]:
    if call.parts == 1 and axes[0] is None and axes[1] is None and axes[2] is not None:
        # Many costates for one state, as in a Jacobian: they share the undoing of that state.
        entries, state, costates = *operands[:2], jnp.moveaxis(operands[2], axes[2], 1)
        samples, size, width = costates.shape
        merged = costates.reshape(samples, size * width)
        state, merged, bars = _backward_p.bind(plans, entries, state, merged, call=call)
        bars = bars.reshape(samples, size, width // state.shape[1], bars.shape[2])
        return [state, merged.reshape(costates.shape), bars], [None, 1, 1]
    size, samples, folded = fold_batch(operands, axes, shared=call.parts)
    results = _backward_p.bind(plans, *folded, call=call)
    return [x.reshape(size, samples, *x.shape[1:]) for x in results], [0] * len(results)


def _with_own_tangent(primitive: Primitive) -> Primitive:
    def jvp(primals: Arrays, tangents: PyTree, *, call: _Call) -> tuple[Arrays, Arrays]:
        pairs = zip(call.jets(primals[1:]), call.jets(tangents[1:]), strict=True)
        operands = [ad.instantiate_zeros(x) for values, dots in pairs for x in (*values, *dots)]
        doubled = dataclasses.replace(call, parts=2 * call.parts)
        jets = call.jets(primitive.bind(primals[0], *operands, call=doubled))
        return [x for own in jets[::2] for x in own], [x for own in jets[1::2] for x in own]

    ad.primitive_jvps[primitive] = jvp
    return primitive


_forward_p = _with_own_tangent(
    define_primitive("adjoint_gates", _forward_shapes, _forward, _forward_batch, True)
)
_backward_p = _with_own_tangent(
    define_primitive("adjoint_gates_reversed", _backward_shapes, _backward, _backward_batch, True)
)


def _bind(
    primitive: Primitive,
    backend: Backend,
    qubits: int,
    gates: Gates,
    vectors: Arrays,
    to_start: bool = False,
) -> Arrays:
    known: GateSpec | PlanIndex | Choices
    if isinstance(gates, Chosen):
        known, plans = gates.choices, gates.number.reshape(1)
    elif isinstance(gates, PackedPlans):
        known, plans = gates.index, gates.data
    else:
        known, plans = gates, NO_PLAN
    call = _Call(backend, qubits, known, to_start)
    return [x.reshape(-1) for x in primitive.bind(plans, *map(one_row, vectors), call=call)]


def apply_gates(
    backend: Backend,
    qubits: int,
    gates: Gates,
    entries: jax.Array,
    state: jax.Array | None,
) -> jax.Array:
    """`Kernel.forward`, for one flat state."""
    vectors = [entries] if state is None else [entries, state]
    return _bind(_forward_p, backend, qubits, gates, vectors)[0]


def undo_gates(backend: Backend, gates: Gates, to_start: bool, *vectors: jax.Array) -> Arrays:
    """`Kernel.backward`, for the entries and one flat state and costate."""
    return _bind(_backward_p, backend, qubits_of(vectors[1]), gates, vectors, to_start)
