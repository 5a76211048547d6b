"""`Chain` runs segments in sequence. `Scan` and `Checkpointed` run one segment in a loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax

from .._tracing.loops import blank_rows, read, repeat
from .._tracing.varying import vary, varying_axes
from .._trees import PyTree, add_cotangents, fill_zeros
from .program import pack
from .schedules import Step, schedule_for, with_row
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
    def over(cls, segment: Segment, **settings: int) -> Self:
        """Scan over the leading axis of every array of `segment`."""
        stacked, shared = eqx.partition(segment, eqx.is_array)
        lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(stacked)}
        if len(lengths) != 1 or lengths == {()}:
            raise ValueError(
                f"The arrays of a scanned segment lead with the axes {sorted(lengths)}. "
                "Give them all one length."
            )
        return cls(stacked, shared, lengths.pop()[0], **settings)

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
        (y, y_bar, shared_bar), stacked_bar = _scan(
            functools.partial(self._round_back, wanted.parameters),
            self._last_carry(y_out, y_out_bar, wanted.parameters),
            (self.stacked, observed_bar, saved),
            length=self.length,
            reverse=True,
        )
        return y, y_bar, dataclasses.replace(self, stacked=stacked_bar, shared=shared_bar)

    def _last_carry(self, y_out: PyTree, y_out_bar: PyTree, flags: PyTree) -> PyTree:
        """The state, its cotangent, and the sum of the shared parameters' cotangents."""
        total = fill_zeros(eqx.filter(self.shared, flags.shared), None)
        return y_out, fill_zeros(y_out, y_out_bar), total

    def _round_back(self, flags: PyTree, carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        """The carry before one round, and the cotangent of that round's own parameters."""
        (y, y_bar, total), (piece, seen_bar, kept) = carry, x
        segment = eqx.combine(piece, self.shared)
        wanted = Wanted(eqx.combine(flags.stacked, flags.shared), True)
        y, y_bar, bar = segment.backward(y, y_bar, seen_bar, kept, wanted)
        bar = fill_zeros(segment, bar)
        total = add_cotangents(total, total, _only(eqx.filter(self.shared, flags.shared), bar))
        own = _only(eqx.filter(self.stacked, flags.stacked), bar)
        return (y, fill_zeros(y, y_bar), total), own


class Checkpointed(Scan):
    """A `Scan` for rounds that save their input, which keeps at most `slots` states in all.

    Going back, it recomputes each round's input from a checkpoint, and calls `forward` on that for
    what the round saves. If that is the input alone, XLA drops the rest of the call.

    Every loop has a known length if `(slots // k) ** k >= length` for some `k`, and a gradient
    then costs `k - 1` more forward runs. With fewer slots it follows the binomial schedule.
    """

    slots: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if self.slots < 1:
            raise ValueError(f"Got slots={self.slots}. A loop must keep at least its first state.")

    def _piece(self, number: jax.Array) -> PyTree:
        arrays, rest = eqx.partition(self.stacked, eqx.is_array)
        return eqx.combine(read(arrays, number), rest)

    def _round(self, number: jax.Array) -> Segment:
        return eqx.combine(self._piece(number), self.shared)

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        """Not by a scan. JAX takes it for granted that a `vmap` puts its axis in the same place in
        the results of `run` and of `forward`, and a scan would put it second."""

        def loop(step: Step, *start: PyTree) -> PyTree:
            return *repeat(0, self.length, lambda i, held: step(i, *held), start, start), None

        return self._through(loop, y)[:2]

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        return self._through(schedule_for(self.length, self.slots).forward, y)

    def _through(self, loop: Callable[..., PyTree], y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        if not self.length:
            return super().forward(y)
        state = pack(y)
        seen_like = eqx.filter_eval_shape(lambda s, y: pack(s._round(0).run(y)[1]), self, y)

        def step(number: jax.Array, arrays: PyTree, observed: PyTree) -> tuple[PyTree, PyTree]:
            y, seen = self._round(number).run(state.skeleton.fill(arrays))
            return pack(y).arrays, with_row(observed, number, pack(seen).arrays)

        arrays, observed, kept = loop(
            step, vary(state.arrays, varying_axes(self)), blank_rows(self.length, seen_like.arrays)
        )
        return state.skeleton.fill(arrays), seen_like.skeleton.fill(observed), kept

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        if not self.length:
            return super().backward(y_out, y_out_bar, observed_bar, saved, wanted)
        flags, state = wanted.parameters, pack(y_out).skeleton
        last = pack(self._last_carry(y_out, y_out_bar, flags))

        def advance(number: jax.Array, arrays: PyTree) -> PyTree:
            return pack(self._round(number).run(state.fill(arrays))[0]).arrays

        def visit(number: jax.Array, arrays: PyTree, held: PyTree) -> PyTree:
            _, _, kept = self._round(number).forward(state.fill(arrays))
            given = self._piece(number), read(observed_bar, number), kept
            carry, own = self._round_back(flags, last.skeleton.fill(held[0]), given)
            return pack(carry).arrays, with_row(held[1], number, own)

        start = last.arrays, fill_zeros(eqx.filter(self.stacked, flags.stacked), None)
        carry, stacked_bar = schedule_for(self.length, self.slots).backward(
            advance, visit, saved, start
        )
        y, y_bar, shared_bar = last.skeleton.fill(carry)
        return y, y_bar, dataclasses.replace(self, stacked=stacked_bar, shared=shared_bar)


def _only(part: PyTree, whole: PyTree) -> PyTree:
    """The leaves of `whole` at the places where `part` has one."""
    return jax.tree.map(
        lambda kept, leaf: None if kept is None else leaf, part, whole, is_leaf=lambda x: x is None
    )
