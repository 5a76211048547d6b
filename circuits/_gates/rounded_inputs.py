"""Checks that rounding the inputs of `repeat` and `trajectory` to float32 keeps their meaning.

In 32-bit mode JAX rounds float64 input before the user's function sees it. That is usually
harmless, but the difference of two large times may lose all its digits. The rounding errors are
known exactly, so a tangent of the user's function gives what they do to the angles and pulses.
"""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._trees import PyTree

from .._base.checks import USE_DOUBLE, Fault, any_traced, poison
from .gate import Gate, Gates, join
from .table import Takes

_MOST_RADIANS = 1e-3
_MOST_OF_THE_DURATION = 1e-5


def _rounding_errors(given: PyTree, stack: jax.Array) -> np.ndarray | None:
    """What `given` lost when it became `stack`, if it is known and lost anything."""
    if stack.dtype != np.float32 or isinstance(given, jax.Array) or any_traced(given):
        return None
    exact = np.asarray(given, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.nan_to_num(exact - exact.astype(np.float32), posinf=0, neginf=0)
    return errors if errors.any() else None


def _may_matter(given: list[np.ndarray], errors: list[np.ndarray]) -> bool:
    """Whether the numbers are large, or close together. Most are not, and cost no second trace."""
    gaps = [np.ptp(x) for x in given]
    gaps += [abs(np.diff(x)).max(initial=0) for x in given if x.ndim > 1]
    gaps += [abs(a - b).max() for a, b in itertools.pairwise(given) if a.shape == b.shape]
    harmless = min([_MOST_RADIANS / 10, *(_MOST_OF_THE_DURATION * gap for gap in gaps if gap)])
    return any(abs(error).max() > harmless for error in errors)


def check_rounding(
    owner: str,
    make: Callable[[PyTree], Gates],
    original: PyTree,
    stacks: PyTree,
    built: Gate,
) -> Gate:
    """Return `built`, the stacked gates that `make` gave for `stacks`, unless rounding spoilt them.

    `original` is the user's input, from which `stacks` was made. If the harm depends on a traced
    value, no error can be raised, and the gates' numbers become NaN instead.
    """
    structure: Any = jax.tree.structure(stacks)
    leaves = jax.tree.leaves(stacks)
    given = structure.flatten_up_to(original)
    found = enumerate(map(_rounding_errors, given, leaves))
    errors = {place: error for place, error in found if error is not None}
    sets_times = any(jax.tree.leaves((p.t0, p.t1)) for _, p in built._taking(Takes.PULSE))
    exact = [np.asarray(given[place], np.float64) for place in errors]
    if not (errors and (sets_times or _may_matter(exact, list(errors.values())))):
        return built

    def numbers(row: PyTree) -> tuple[jax.Array, jax.Array]:
        gates = join(make(row))
        durations = [pulse.t1 - pulse.t0 for _, pulse in gates._taking(Takes.PULSE)]
        return gates._angles.flat(np.float32), jnp.array(durations, np.float32)

    def of_rounded(rounded: dict[int, jax.Array]) -> tuple[jax.Array, jax.Array]:
        merged = [rounded.get(place, leaf) for place, leaf in enumerate(leaves)]
        return jax.vmap(numbers)(jax.tree.unflatten(structure, merged))

    point = {place: leaves[place] for place in errors}
    direction = {place: error.astype(np.float32) for place, error in errors.items()}
    (_, durations), changes = jax.lax.stop_gradient(jax.jvp(of_rounded, [point], [direction]))
    # Errors are summed over the rounds. For pulses that lie end to end, they then cancel.
    turned, lost = (abs(jnp.cumsum(jnp.nan_to_num(x), 0)).max(0, initial=0) for x in changes)
    total = jnp.maximum(abs(durations).sum(0), jnp.finfo(np.float32).tiny)
    start = f"Rounding the input of {owner} to float32 changes"
    remedy = f"Measure time from a nearer origin, take differences beforehand, or {USE_DOUBLE}"
    faults = [
        Fault(turned, _MOST_RADIANS, lambda _, size: f"{start} an angle by {size:.2g}. {remedy}"),
        Fault(
            lost / total,
            _MOST_OF_THE_DURATION,
            lambda _, size: f"{start} the time of Evolve by {size:.2g} of its length. {remedy}",
        ),
    ]
    for fault in faults:
        fault.raise_if_known()
    return _poisoned(built, faults) if any_traced(faults) else built


def _poisoned(gates: Gate, faults: list[Fault]) -> Gate:
    floats, others = eqx.partition(gates, eqx.is_inexact_array)
    return eqx.combine(poison(floats, faults), others)
