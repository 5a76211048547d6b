"""Operations that pick the largest of some candidates, or put them in order."""

import math
from collections.abc import Container

import jax
import jax.numpy as jnp
import numpy as np

from .graph import Node, is_real
from .rules import Arrays, Pair, Rule


class Order(Rule):
    """A cell is the index of the candidate that has one rank. Its margin is that candidate's lead
    over the next rank, or its lag behind the one before, whichever is less."""

    is_affine = False

    def __init__(self, node: Node, used: Container[int]) -> None:
        super().__init__(node, used)
        self.is_continuous = is_real(node.eqn.outvars[0]) and not any(
            number in used for number in node.outputs[1:]
        )
        params = node.eqn.params
        self.axis = params.get("dimension", params.get("axis", -1))
        if node.name in ("sort", "top_k"):
            lengths = list(self.shape)
            ranks = lengths.pop(self.axis)
            self.shape = (*lengths, ranks)
        else:
            self.shape = (*self.shape, 1)

    def _candidates(self, x: jax.Array, blank: float = 0) -> jax.Array:
        """In the last axis. `blank` fills the places that have none."""
        name, params = self.node.name, self.node.eqn.params
        if name in ("sort", "top_k"):
            return jnp.moveaxis(x, self.axis, -1)
        if "axes" in params:
            moved = jnp.moveaxis(x, params["axes"], range(-len(params["axes"]), 0))
            return moved.reshape(*self.shape[:-1], -1)
        places = _running(x.shape, **params) if "cum" in name else _windows(x.shape, **params)
        return jnp.append(x.ravel(), jnp.full(1, blank, x.dtype))[places]

    def _scores(self, x: jax.Array) -> jax.Array:
        ascends = self.node.name == "sort" or "min" in self.node.name
        return self._candidates(-x if ascends else x, -np.inf)

    def argument(self, *operands: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self._scores(operands[0]), self.cell(*operands), -1)

    def cell(self, *operands: jax.Array) -> jax.Array:
        scores, ranks = jax.lax.stop_gradient(self._scores(operands[0])), self.shape[-1]
        return (
            jnp.argmax(scores, -1)[..., None] if ranks == 1 else jnp.argsort(-scores)[..., :ranks]
        )

    def margins(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        scores = self._scores(operands[0])
        own = jnp.take_along_axis(scores, cell, -1)
        far = rest = jnp.full_like(own[..., :1], -jnp.inf)
        if self.shape[-1] < scores.shape[-1]:
            places = jax.lax.broadcasted_iota(
                cell.dtype, (*cell.shape, scores.shape[-1]), cell.ndim
            )
            ranked = jnp.any(places == cell[..., None], axis=-2)
            rest = jnp.max(jnp.where(ranked, -jnp.inf, scores), -1, keepdims=True)
        gaps = jnp.concatenate([-far, own], -1) - jnp.concatenate([own, rest], -1)
        least = jnp.where(gaps[..., 1:] < gaps[..., :-1], gaps[..., 1:], gaps[..., :-1])
        return least, least

    def neighbours(self, cell: jax.Array, *operands: jax.Array) -> Pair:
        return (self.cell(*operands),) * 2

    def locked(self, cell: jax.Array, *operands: jax.Array) -> Arrays:
        if self.node.name.startswith("arg"):
            return [cell[..., 0]]
        picked = [jnp.take_along_axis(self._candidates(x), cell, -1) for x in operands]
        if self.node.name not in ("sort", "top_k"):
            return [picked[0][..., 0]]
        return [jnp.moveaxis(x, -1, self.axis) for x in (*picked, cell)][: len(self.node.outputs)]


def _numbered(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _running(shape: tuple[int, ...], axis: int, reverse: bool) -> np.ndarray:
    """For each entry, the places of those up to it along an axis. -1 is no place."""
    rows = np.moveaxis(_numbered(shape), axis, -1)[..., None, :]
    earlier = np.tri(shape[axis], dtype=bool)
    return np.moveaxis(np.where(earlier.T if reverse else earlier, rows, -1), -2, axis)


def _windows(shape: tuple[int, ...], **params: tuple) -> np.ndarray:
    """For each window of a pooling, the places of its entries. -1 is no place."""
    steps, gaps = params["base_dilation"], params["window_dilation"]
    spread = np.full([(n - 1) * step + 1 for n, step in zip(shape, steps, strict=True)], -1)
    spread[tuple(slice(None, None, step) for step in steps)] = _numbered(shape)
    spans = [(n - 1) * gap + 1 for n, gap in zip(params["window_dimensions"], gaps, strict=True)]
    padded = np.pad(spread, params["padding"], constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans)
    windows = windows[tuple(slice(None, None, n) for n in (*params["window_strides"], *gaps))]
    return windows.reshape(*windows.shape[: len(shape)], -1).astype(np.int32)
