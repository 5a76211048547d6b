"""One interval of an ODE as a segment, to sit in a chain among others."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint import Segment, Wanted
from adjoint._trees import PyTree, fill_zeros, is_zero

from ._flow import Flow
from ._layout import Layout
from ._options import Options
from ._setup import build_problem


class Interval(Segment):
    """A flow on the caller's own form of the state. It observes nothing."""

    flow: Flow
    layout: Layout = eqx.field(static=True)

    def run(self, y: PyTree) -> tuple[PyTree, None]:
        return self.layout.unflatten(self.flow.run(self.layout.flatten(y))[0]), None

    def forward(self, y: PyTree) -> tuple[PyTree, None, PyTree]:
        vector, _, saved = self.flow.forward(self.layout.flatten(y))
        return self.layout.unflatten(vector), None, saved

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        bar = None
        if not is_zero(y_out_bar):
            pull = jax.linear_transpose(self.layout.unflatten, self.layout.flatten(y_out))
            (bar,) = pull(fill_zeros(y_out, y_out_bar))
        inner = Wanted(wanted.parameters.flow, wanted.state)
        vector, vector_bar, flow_bar = self.flow.backward(None, bar, None, saved, inner)
        y = self.layout.unflatten(vector)
        if vector_bar is None:
            return y, None, None
        (y_bar,) = jax.linear_transpose(self.layout.flatten, y)(vector_bar)
        return y, y_bar, Interval(flow_bar, self.layout)


def interval_segment(
    f: Callable[[jax.Array, PyTree, PyTree], PyTree],
    y_like: PyTree,
    t0: Any,
    t1: Any,
    args: PyTree = None,
    *,
    rtol: Any = None,
    atol: Any = None,
    max_steps: Any = 100_000,
    throw: bool = True,
    anchors: int = 0,
) -> Segment:
    """The segment that takes `y(t0)` to `y(t1)` under `y' = f(t, y, args)`.

    With no anchors, which suits a flow that preserves the norm, it keeps only its two ends, and
    the backward pass fails if the state that it rebuilds has drifted from the first.
    """
    for name, t in ("t0", t0), ("t1", t1):
        if jnp.ndim(t) != 0:
            raise ValueError(f"{name} has the shape {jnp.shape(t)}. Give one time.")
    layout = Layout.of(y_like)
    problem = build_problem(
        f,
        layout,
        [t0, t1],
        args,
        rtol=rtol,
        atol=atol,
        max_steps=max_steps,
        throw=throw,
        options=Options(anchors=anchors),
    )
    return Interval(Flow(problem), layout)
