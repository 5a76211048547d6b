"""The operations that switch.

Each cuts the range of an argument into numbered cells, and is smooth within a cell. Locking that
number continues the operation smoothly beyond the cell's ends.
"""

import abc
from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .graph import Node, array_type

Arrays = Sequence[jax.Array]
Pair = tuple[jax.Array, jax.Array]


class Rule(abc.ABC):
    is_continuous = False
    is_affine = True
    """Whether its margins are affine in its operands."""

    def __init__(self, node: Node, used: Container[int]) -> None:
        """`used` has the values that something reads."""
        self.node = node
        self.shape = array_type(node.eqn.outvars[0]).shape

    def argument(self, *operands: jax.Array) -> jax.Array:
        return operands[0] - operands[1] if len(operands) == 2 else operands[0]

    def cell(self, *operands: jax.Array) -> jax.Array:
        """The cell that the argument lies in."""
        return self.node.bind(operands)[-1]

    @abc.abstractmethod
    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        """How far the argument lies above the cell's lower end, and below its upper one."""

    def neighbours(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        return cell - 1, cell + 1

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        """The results, as if the argument lay in that cell."""
        return [*(self.node.bind(operands)[:-1] if self.node.outputs[1:] else []), cell]


class _Threshold(Rule):
    """Cell 0 lies below zero, and cell 1 above."""

    def cell(self, *operands: jax.Array) -> jax.Array:
        return self.argument(*operands) > 0

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        x = self.argument(*operands)
        return jnp.where(cell > 0, x, jnp.inf), jnp.where(cell > 0, jnp.inf, -x)


class Comparison(_Threshold):
    @property
    def _holds_below(self) -> bool:
        return self.node.name in ("lt", "le", "signbit")

    def cell(self, *operands: jax.Array) -> jax.Array:
        return self.node.bind(operands)[0] != self._holds_below

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        return [(cell > 0) != self._holds_below]


class Kink(_Threshold):
    """`max`, `min`, `abs` and `relu`."""

    is_continuous = True

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        a, b = operands[0], operands[-1]
        above, below = {"max": (a, b), "min": (b, a), "abs": (a, -a), "relu": (a, 0 * a)}[
            self.node.name
        ]
        return [jnp.where(cell > 0, above, below)]


class Clamp(Rule):
    is_continuous = True

    def _parts(self, *operands: jax.Array) -> Arrays:
        x = operands[0]
        return operands if len(operands) == 3 else (jnp.zeros_like(x), x, jnp.full_like(x, 6))

    def argument(self, *operands: jax.Array) -> jax.Array:
        return self._parts(*operands)[1]

    def cell(self, *operands: jax.Array) -> jax.Array:
        low, x, high = self._parts(*operands)
        return jnp.where(x <= low, 0, jnp.where(x < high, 1, 2))

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        low, x, high = self._parts(*operands)
        return _pick(cell, jnp.inf, x - low, x - high), _pick(cell, low - x, high - x, jnp.inf)

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        return [_pick(cell, *self._parts(*operands))]


def _pick(cell: jax.Array, *cases: jax.Array | float) -> jax.Array:
    return jnp.where(cell == 0, cases[0], jnp.where(cell == 1, cases[1], cases[2]))


class Angle(_Threshold):
    """`atan2`, which jumps by a turn across the negative axis."""

    def argument(self, *operands: jax.Array) -> jax.Array:
        return operands[0]

    def cell(self, *operands: jax.Array) -> jax.Array:
        return self.node.bind(operands)[0] >= 0

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        (angle,) = self.node.bind(operands)
        turn = jnp.where(cell > 0, 2 * np.pi, -2 * np.pi).astype(angle.dtype)
        return [jnp.where((operands[1] < 0) & ((angle >= 0) != (cell > 0)), angle + turn, angle)]


class Sign(Rule):
    """Cell 0 has no width. Only an argument that starts or rests there is ever in it."""

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        (x,) = operands
        return jnp.where(cell >= 0, x, jnp.inf), jnp.where(cell <= 0, -x, jnp.inf)

    def neighbours(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        beyond = (operands[0] != 0).astype(cell.dtype)
        return -beyond, beyond

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        return [jnp.where(jnp.isnan(operands[0]), jnp.nan, cell.astype(operands[0].dtype))]


class Equality(Rule):
    """Cell 1, where the two are equal, has no width. Equality that lasts begins where a kink
    flattens one of them, so cell 0 has no margin, and is left only with that kink."""

    def cell(self, *operands: jax.Array) -> jax.Array:
        return operands[0] == operands[1]

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        x = self.argument(*operands)
        return jnp.where(cell > 0, x, jnp.inf), jnp.where(cell > 0, -x, jnp.inf)

    def neighbours(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        return (self.cell(*operands),) * 2

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        return [(cell > 0) == (self.node.name == "eq")]


class Rounding(Rule):
    """Roundings, and the quotient in a remainder. A cell is the integer that is rounded to."""

    def argument(self, *operands: jax.Array) -> jax.Array:
        return operands[0] / operands[1] if len(operands) == 2 else operands[0]

    def _is_fine(self, *operands: jax.Array) -> jax.Array:
        """Whether the argument can tell one cell from the next."""
        x = self.argument(*operands)
        return jnp.abs(x) < 0.5 / jnp.finfo(x.dtype).eps

    def cell(self, *operands: jax.Array) -> jax.Array:
        result = self.node.bind(operands)[0]
        if self.node.name in ("rem", "remainder"):
            result = jnp.round((operands[0] - result) / operands[1])
        return jnp.where(self._is_fine(*operands), result, 0)

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        x, name = self.argument(*operands), self.node.name
        offset = x - cell.astype(x.dtype)
        if name in ("rem", "convert_element_type"):
            below, above = (cell <= 0).astype(x.dtype), (cell >= 0).astype(x.dtype)
        else:
            below = jnp.full_like(x, {"ceil": 1, "round": 0.5}.get(name, 0))
            above = 1 - below
        fine = self._is_fine(*operands)
        return jnp.where(fine, offset + below, jnp.inf), jnp.where(fine, above - offset, jnp.inf)

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        plain = self.node.bind(operands)
        results = [cell.astype(plain[0].dtype)]
        if len(operands) == 2:
            results.append(operands[0] - results[0] * operands[1])
        results = results[1:] if self.node.name in ("rem", "remainder") else results
        return [
            jnp.where(self._is_fine(*operands), *pair) for pair in zip(results, plain, strict=False)
        ]


class TableSearch(Rule):
    """`searchsorted`, in one table or in one for each value."""

    def argument(self, *operands: jax.Array) -> jax.Array:
        table, x = operands
        return x - table[..., 0]

    def ends(self, cell: jax.Array, table: jax.Array) -> jax.Array:
        """The entries on either side of each cell, in the last axis."""
        places = jnp.clip(jnp.stack([cell - 1, cell], -1), 0, table.shape[-1] - 1)
        return table[places] if table.ndim == 1 else jnp.take_along_axis(table, places, -1)

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        table, x = operands[:2]
        ends = operands[2] if len(operands) == 3 else self.ends(cell, table)
        x = x.astype(jnp.promote_types(x.dtype, ends.dtype))
        low, high = jnp.unstack(ends.astype(x.dtype), axis=-1)
        return jnp.where(cell > 0, x - low, jnp.inf), jnp.where(
            cell < table.shape[-1], high - x, jnp.inf
        )


class Ranking(Rule):
    """Indices from a sort on several keys, or from a search in several tables. A change is seen,
    but has no derivative."""

    is_affine = False

    def argument(self, *operands: jax.Array) -> jax.Array:
        return self.cell(*operands)

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        same = jnp.where(self.cell(*operands).astype(cell.dtype) == cell, 1.0, -1.0)
        return same, same

    def neighbours(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        return (self.cell(*operands),) * 2


class Turn(Rule):
    """No switch, but the places where a sine or a square turns round. Between them it crosses any
    level at most once, so a window cannot open and close unseen."""

    is_continuous = True

    @property
    def _is_wave(self) -> bool:
        return self.node.name in ("sin", "cos")

    def argument(self, *operands: jax.Array) -> jax.Array:
        x = operands[0]
        return x / np.pi + 0.5 * (self.node.name == "sin") if self._is_wave else x

    def cell(self, *operands: jax.Array) -> jax.Array:
        x = self.argument(*operands)
        return jnp.floor(x) if self._is_wave else jnp.where(x > 0, 0, -1)

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        x = self.argument(*operands)
        if self._is_wave:
            offset = x - cell.astype(x.dtype)
            return offset, 1 - offset
        return jnp.where(cell < 0, jnp.inf, x), jnp.where(cell < 0, -x, jnp.inf)

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        return self.node.bind(operands)
