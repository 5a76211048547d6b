"""`Chain` runs segments in sequence, and `Scan` runs one segment in a loop."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from .._trees import PyTree, add_cotangents, fill_zeros
from .segment import Segment, Wanted


def _output_like(segment: Segment, state_like: Callable[[], PyTree]) -> PyTree:
    return eqx.filter_eval_shape(lambda s, y: s.run(y)[0], segment, state_like())


class Chain(Segment):
    """A segment that runs `segments` one after another.

    What it observes is a tuple, with an entry for each segment. The backward pass goes through
    them in reverse, and the input that one segment rebuilds serves as the output of the one
    before it. So the chain stores no state between segments.
    """

    segments: tuple[Segment, ...] = eqx.field(converter=tuple)

    def hoisted(self, state_like: Callable[[], PyTree]) -> Segment:
        segments = []
        for segment in self.segments:
            segments.append(segment.hoisted(state_like))
            state_like = functools.cache(functools.partial(_output_like, segments[-1], state_like))
        return Chain(tuple(segments))

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        observed = []
        for segment in self.segments:
            y, seen = segment.run(y)
            observed.append(seen)
        return y, tuple(observed)

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        observed, saved = [], []
        for segment in self.segments:
            y, seen, kept = segment.forward(y)
            observed.append(seen)
            saved.append(kept)
        return y, tuple(observed), tuple(saved)

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        flags = wanted.parameters.segments
        trained = [any(jax.tree.leaves(flag)) for flag in flags]
        first = 0 if wanted.state else [*trained, True].index(True)
        y, y_bar = y_out, y_out_bar
        bars: list[Any] = [None] * len(flags)
        for i in reversed(range(first, len(flags))):
            seen_bar, kept = (None if each is None else each[i] for each in (observed_bar, saved))
            y, y_bar, bars[i] = self.segments[i].backward(
                y, y_bar, seen_bar, kept, Wanted(flags[i], wanted.state or i > first)
            )
        return y, y_bar, Chain(tuple(bars))


def _scan(body: Callable[..., PyTree], carry: PyTree, xs: PyTree, **options: Any) -> PyTree:
    """`lax.scan`, with non-array leaves allowed anywhere. They pass through unchanged."""
    carry_arrays, carry_rest = eqx.partition(carry, eqx.is_array)
    xs_arrays, xs_rest = eqx.partition(xs, eqx.is_array)
    ys_rest = None

    def array_body(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        nonlocal ys_rest
        carry, y = body(eqx.combine(carry, carry_rest), eqx.combine(x, xs_rest))
        y, ys_rest = eqx.partition(y, eqx.is_array)
        return eqx.filter(carry, eqx.is_array), y

    carry_arrays, ys = jax.lax.scan(array_body, carry_arrays, xs_arrays, **options)
    return eqx.combine(carry_arrays, carry_rest), eqx.combine(ys, ys_rest)


class Scan(Segment):
    """One segment run `length` times, traced once. Observations are stacked.

    `stacked` and `shared` are the two halves of that segment, as from `eqx.partition`. Arrays
    of `stacked` lead with an axis of `length`; those of `shared` serve every round. The
    segment's functions must be hoisted already.
    """

    stacked: PyTree
    shared: PyTree
    length: int = eqx.field(static=True)

    @classmethod
    def over(cls, segment: Segment) -> "Scan":
        """Scan over the leading axis of every array of `segment`."""
        stacked, shared = eqx.partition(segment, eqx.is_array)
        lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(stacked)}
        if len(lengths) != 1 or lengths == {()}:
            raise ValueError(
                f"The arrays of a scanned segment lead with the axes {sorted(lengths)}. "
                "Give them all one length."
            )
        return cls(stacked, shared, lengths.pop()[0])

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        def body(y: PyTree, piece: Segment) -> tuple[PyTree, PyTree]:
            return eqx.combine(piece, self.shared).run(y)

        return _scan(body, y, self.stacked, length=self.length)

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        def body(y: PyTree, piece: Segment) -> tuple[PyTree, PyTree]:
            y, seen, kept = eqx.combine(piece, self.shared).forward(y)
            return y, (seen, kept)

        y, (observed, saved) = _scan(body, y, self.stacked, length=self.length)
        return y, observed, saved

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        flags = wanted.parameters
        each_round = Wanted(eqx.combine(flags.stacked, flags.shared), True)
        trained_stacked = eqx.filter(self.stacked, flags.stacked)
        trained_shared = eqx.filter(self.shared, flags.shared)

        def body(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            y, y_bar, total = carry
            piece, seen_bar, kept = x
            segment = eqx.combine(piece, self.shared)
            y, y_bar, bar = segment.backward(y, y_bar, seen_bar, kept, each_round)
            bar = fill_zeros(segment, bar)
            total = add_cotangents(total, total, _only(trained_shared, bar))
            return (y, fill_zeros(y, y_bar), total), _only(trained_stacked, bar)

        start = y_out, fill_zeros(y_out, y_out_bar), fill_zeros(trained_shared, None)
        (y, y_bar, shared_bar), stacked_bar = _scan(
            body, start, (self.stacked, observed_bar, saved), length=self.length, reverse=True
        )
        return y, y_bar, Scan(stacked_bar, shared_bar, self.length)


def _only(part: PyTree, whole: PyTree) -> PyTree:
    """The leaves of `whole` at the places where `part` has one."""
    return jax.tree.map(
        lambda kept, leaf: None if kept is None else leaf, part, whole, is_leaf=lambda x: x is None
    )
