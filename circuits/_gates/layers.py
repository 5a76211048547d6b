"""Many gates from one array of angles, at the cost of a few traced operations."""

from collections.abc import Callable, Iterable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._trees import PyTree

from .._base.arrays import Numbers, as_array, is_traced, to_leaf
from .._base.checks import Wires, check_angles, is_integer, listed
from .channels import check_known_rates
from .gate import Gate, Gates, join
from .parameters import Parameters
from .rounded_inputs import check_rounding


def layer(
    gate: Callable[..., Gate], angles: Numbers | None = None, *, wires: Iterable[Wires]
) -> Gate:
    """Apply one type of gate to many wires, as in `layer(RY, angles, wires=range(4))`.

    Each entry of `wires` is a wire, or a tuple of wires for a gate such as `CNOT`. `angles` has an
    angle for each entry, or a row of angles if the gate takes several. A single number is used for
    every entry. For a channel, they are its rates. This traces much faster than making the gates
    one by one.
    """
    if not callable(gate):
        raise TypeError(
            f"layer got {gate!r}. Give the gate uncalled, as in layer(RX, angles, ...)."
        )
    if is_integer(wires):
        raise TypeError(f"layer got wires={wires}. Give a list of wires, such as range({wires}).")
    places = listed(wires)
    if angles is None:
        return join([gate(wires=place) for place in places])
    values = check_angles("layer", angles)
    if values.ndim == 0:
        values = values.repeat(len(places))
    if values.ndim > 2 or len(values) != len(places):
        raise ValueError(
            f"layer got angles of shape {values.shape} for {len(places)} gates. Give one angle "
            "or one row for each gate, and use repeat() for several layers."
        )
    # These are valid rates too, for every channel.
    markers = [0.25 + i / 64 for i in range(values.shape[1] if values.ndim == 2 else 1)]
    gates = [gate(*markers, wires=place) for place in places]
    if all(_holds_exactly(one, "_angles", markers) for one in gates):
        shape = join([Gate(one._operations, None, one._matrices, one._payloads) for one in gates])
        return Gate(shape._operations, Parameters([values]), shape._matrices, shape._payloads)
    if all(
        _holds_exactly(one, "_matrices", markers) and len(one._operations) == 1 for one in gates
    ):
        for one, row in zip(gates, () if is_traced(values) else np.asarray(values), strict=False):
            check_known_rates(one._operations[0].type, list(row.reshape(-1, 1)))
        return Gate([one._operations[0] for one in gates], matrices=Parameters([values]))
    raise ValueError(
        "The function given to layer must hand its angles to one gate, unchanged. "
        "Transform the array of angles first, or use repeat()."
    )


def _holds_exactly(gate: object, numbers: str, markers: list[float]) -> bool:
    """By identity: a function such as `abs` changes some angles, and not others."""
    pieces = getattr(gate, numbers).pieces if isinstance(gate, Gate) else ()
    return list(map(id, pieces)) == list(map(id, markers))


def repeat(make_layer: Callable[[PyTree], Gates], angles: PyTree) -> Gate:
    """The gates of `make_layer(angles[0])`, then of `make_layer(angles[1])`, and so on.

    `angles` is an array, or a pytree of arrays, with one entry for each round along its first axis.
    `make_layer` returns gates or a circuit. It is traced for all the rounds at once, so it must
    return the same gates each time, with only their numbers changed.
    """
    stacks, rounds = as_rounds("repeat", "angles", angles)
    if rounds == 0:
        return join([])
    stacked = jax.vmap(lambda one: join(make_layer(one)))(stacks)
    stacked = check_rounding("repeat", make_layer, angles, stacks, stacked)
    for piece in stacked._angles.pieces:
        check_angles("repeat", piece)
    return Gate(
        tuple(stacked._operations) * rounds,
        stacked._angles.unstacked(rounds),
        stacked._matrices.unstacked(rounds),
        [payload for i in range(rounds) for payload in _row(stacked._payloads, i)],
    )


def as_rounds(owner: str, name: str, given: PyTree) -> tuple[PyTree, int]:
    """A pytree of arrays that share a leading axis, and its length."""
    stacks = jax.tree.map(_as_stack, given, is_leaf=_is_list_of_numbers)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(stacks)}
    if len(lengths) != 1 or lengths == {()}:
        raise ValueError(
            f"{owner} got {name} of shapes {[leaf.shape for leaf in jax.tree.leaves(stacks)]}. "
            "Give them all one leading axis, with an entry for each round."
        )
    return stacks, lengths.pop()[0]


def _is_list_of_numbers(value: object) -> bool:
    """A tuple of lists, or a list of arrays, is not one: those are pytrees of stacks."""
    if not isinstance(value, list | tuple):
        return False
    entries = jax.tree.leaves(value) if isinstance(value, list) else value
    return all(eqx.is_array_like(entry) and np.ndim(entry) == 0 for entry in entries)


def _as_stack(value: Numbers) -> jax.Array:
    """Python's floats leave the precision to the rest of the circuit, here as elsewhere."""
    is_typed_in = any(type(leaf) in (float, complex) for leaf in jax.tree.leaves(value))
    return jnp.asarray(to_leaf(as_array(value)) if is_typed_in else value)


def _row(payloads: Sequence[PyTree], index: int) -> Sequence[PyTree]:
    return jax.tree.map(lambda leaf: leaf[index], payloads)
