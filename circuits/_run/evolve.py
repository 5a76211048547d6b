"""`Evolve`: a gate that solves Schrödinger's or Lindblad's equation, inside the circuit's sweep."""

import numbers
from collections.abc import Callable, Iterable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adjoint._tracing.closures import hoist
from adjoint._trees import PyTree

from .._base.arrays import Array, Numbers, as_own_array, to_leaf
from .._base.checks import Wires, any_traced, is_integer
from .._gates.gate import DISSIPATIVE, Gate, Operation
from .._gates.table import GATES
from .._measure.observable import Observable
from .dissipator import Dissipator
from .piecewise import Piecewise, has_times
from .pulse import FEWEST_STEPS, Pulse, coefficient_names
from .pulse_precision import rounded_times

Coefficient = Callable[[jax.Array, PyTree], ArrayLike] | Piecewise | float | jax.Array
Term = tuple[Coefficient, Observable] | Observable
Jump = tuple[Coefficient, Numbers, Wires]


def Evolve(
    terms: Iterable[Term] | Observable,
    t0: ArrayLike,
    t1: ArrayLike,
    args: PyTree = None,
    *,
    dissipators: Iterable[Jump] = (),
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 100_000,
    max_step: float | None = None,
) -> Gate:
    """The gate that solves `i psi' = sum of c(t, args) H psi` from `t0` to `t1`.

    It is differentiable in `args`, the times, the numbers in each `H`, and all that the
    coefficients close over. These are leaves of the circuit, but not among its `angles`.

    Args:
        terms: Pairs `(c, H)`. `H` is any observable, and `c` is a real number, a `Piecewise`,
            or a function `c(t, args)`. An observable alone has the coefficient 1. With no
            function among them, the gate is a series for each slice, which is much faster.
        t0, t1: The times at which it starts and ends, in either order if nothing dissipates.
        args: Any pytree.
        dissipators: Triples `(rate, L, wires)`, of a coefficient that is never negative, a matrix
            and the wires that it acts on. The gate then solves Lindblad's equation, in which each
            adds `rate (L rho L† - (L† L rho + rho L† L) / 2)`. `terms` may then be empty.
        rtol, atol: Their sum bounds the norm of each step's error in the state, or of a whole
            series'. They default to 1e-8 and 0 in double precision, and 1e-5 and 0 in single.
        max_steps: The most steps in each of the two passes. A series counts one for every 8
            radians that it may turn the state.
        max_step: The longest step, where a coefficient is a function. Narrow pulses are found
            without it, unless they are inside a callback or a `while_loop`.
    """
    jumps = _jumps(dissipators)
    coefficients, observables = zip(*_pairs(terms, bool(jumps)), *jumps, strict=True)
    names = coefficient_names(observables)
    _check_controls(rtol, atol, max_steps, max_step)
    arrays, rest = eqx.partition(jax.tree.map(_as_leaf, args, is_leaf=_is_module), eqx.is_array)

    start, end = _real("t0", t0), _real("t1", t1)
    if not (jax.enable_x64.value or any_traced((start, end))):
        varies = any(callable(c) or has_times(c) for c in coefficients)
        start, end = rounded_times(start, end, varies)

    def varying(t: jax.Array, arrays: PyTree) -> list[jax.Array | None]:
        given = eqx.combine(arrays, rest)
        return [
            jnp.asarray(to_leaf(_real(names[k], c(t, given)))) if callable(c) else None
            for k, c in enumerate(coefficients)
        ]

    pulse = Pulse(
        # Traced now, so that captured values become leaves and equal functions compile once.
        varying=hoist(varying, jax.ShapeDtypeStruct((), jnp.result_type(float)), arrays),
        constants=tuple(
            None if callable(c) else c if isinstance(c, Piecewise) else _real(names[k], c)
            for k, c in enumerate(coefficients)
        ),
        observables=observables,
        t0=start,
        t1=end,
        args=arrays,
        rtol=None if rtol is None else float(rtol),
        atol=None if atol is None else float(atol),
        max_steps=int(max_steps),
        max_step=None if max_step is None else float(max_step),
    )
    for fault in pulse.known_faults():
        fault.raise_if_known()
    wires = tuple(sorted({wire for observable in observables for wire in observable.wires}))
    operation = Operation(GATES["Evolve"], wires, DISSIPATIVE if jumps else None)
    return Gate([operation], payloads=[jax.tree.map(to_leaf, pulse)])


def _jumps(dissipators: Iterable[Jump]) -> list[tuple[Coefficient, Dissipator]]:
    found = []
    for k, one in enumerate(dissipators if isinstance(dissipators, Iterable) else [dissipators]):
        if not (isinstance(one, Sequence) and len(one) == 3) or isinstance(one[1], Observable):
            raise TypeError(
                f"Evolve got the dissipator {one!r}. Give a list of triples (rate, matrix, wires), "
                "such as [(0.1, [[0, 1], [0, 0]], 0)]."
            )
        found.append((one[0], Dissipator.of(f"Evolve's dissipator {k}", *one[1:])))
    return found


def _pairs(
    terms: Iterable[Term] | Observable, may_be_empty: bool
) -> list[tuple[Coefficient, Observable]]:
    given = list(terms) if isinstance(terms, Iterable) else [terms]
    pairs = [(1.0, term) if isinstance(term, Observable) else term for term in given]
    checked: Sequence[object] = pairs if pairs or may_be_empty else [given]
    for pair in checked:
        if not (
            isinstance(pair, Sequence)
            and len(pair) == 2
            and isinstance(pair[1], Observable)
            and not isinstance(pair[0], Observable)
        ):
            raise TypeError(
                f"Evolve got the term {pair!r}. Give a list of pairs (coefficient, observable), "
                'such as [(lambda t, a: a * t, PauliSum([1.0], ["X0"]))].'
            )
    return pairs


def _check_controls(rtol: object, atol: object, max_steps: object, max_step: object) -> None:
    if max_step is not None and not (isinstance(max_step, numbers.Real) and float(max_step) > 0):
        raise ValueError(f"Evolve got max_step={max_step!r}. Give a positive Python number.")
    for name, value in ("rtol", rtol), ("atol", atol):
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < 1):
            raise ValueError(f"Evolve got {name}={value!r}. Give a Python number in [0, 1).")
    if not is_integer(max_steps) or max_steps < FEWEST_STEPS:
        raise ValueError(
            f"Evolve got max_steps={max_steps!r}. Give an integer of at least {FEWEST_STEPS}."
        )


def _real(name: str, value: ArrayLike) -> Array:
    try:
        array = as_own_array(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} of Evolve is {value!r}. Give one real number.") from None
    if jnp.iscomplexobj(array):
        raise TypeError(
            f"{name} of Evolve is complex. Give a real number: a complex drive is two real "
            "ones, on X and on Y."
        )
    if array.shape != ():
        raise ValueError(f"{name} of Evolve has shape {array.shape}. Give one real number.")
    return array


def _is_module(node: object) -> bool:
    return isinstance(node, eqx.Module)


def _as_leaf(value: object) -> object:
    """Floats become arrays, so that new values reuse a compiled program. A module's own floats
    are often settings, and stay as they are."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return to_leaf(as_own_array(value)) if isinstance(value, float | complex) else value
