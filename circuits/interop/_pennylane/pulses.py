"""PennyLane's `ParametrizedEvolution`, as an `Evolve` gate."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from pennylane.pulse import ParametrizedEvolution

from adjoint._trees import PyTree

from ..._gates.gate import Gate
from ..._measure.observable import Observable
from ..._run.evolve import Coefficient, Evolve

Shape = Callable[[PyTree, jax.Array], ArrayLike]


def is_pulse(op: object) -> bool:
    """With `return_intermediate` it is a batch of matrices instead."""
    is_called = isinstance(op, ParametrizedEvolution) and op.has_matrix
    return is_called and not getattr(op, "hyperparameters", {})["return_intermediate"]


def listed(*items: object) -> list[object]:
    return list(items)


def pulse(
    times: jax.Array,
    observables: Sequence[Observable],
    constants: Sequence[jax.Array],
    parameters: Sequence[jax.Array],
    shapes: tuple[Shape, ...],
    reorder: Callable[..., PyTree] | None,
    tolerance: float | None,
    max_step: float | None,
) -> Gate:
    """The terms with constant coefficients come first."""

    def coefficient(k: int, t: jax.Array, parameters: PyTree) -> ArrayLike:
        own = parameters if reorder is None else reorder(parameters, shapes)
        return jnp.reshape(shapes[k](own[k], t), ())

    varying = [functools.partial(coefficient, k) for k in range(len(shapes))]
    coefficients: list[Coefficient] = [*constants, *varying]
    terms = zip(coefficients, observables, strict=True)
    finest = 4 * float(jnp.finfo(jnp.result_type(times, float)).eps)
    rtol = tolerance and max(tolerance, finest)
    return Evolve(terms, times[0], times[-1], list(parameters), rtol=rtol, max_step=max_step)
