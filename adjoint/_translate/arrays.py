"""Arrays in a thread. A small one is a list of scalars, which the C++ compiler keeps in registers,
and which costs nothing to slice or to join. A large one is in a buffer, and is made by a loop."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .code import Code, Index, Scalar, c_type, constant
from .graph import Value

_LARGEST_ON_STACK, _STACK_BYTES = 1024, 4096

Place = Sequence[Index]


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A pointer. Two of one size may trade what they point to, in place of a copy."""

    name: str
    dtype: np.dtype
    size: int
    is_writable: bool = True


@dataclasses.dataclass
class Array:
    shape: tuple[int, ...]
    dtype: np.dtype
    entries: list[Scalar] | None = None
    """In row-major order. If they are all alike, there may be only one."""
    buffer: Buffer | None = None
    formula: Callable[[Place], Scalar] | None = None
    """For an array that is not stored."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshaped(self, shape: tuple[int, ...]) -> "Array":
        if shape == self.shape:
            return self
        other, formula = Array(shape, self.dtype, self.entries, self.buffer), self.formula
        if formula is not None:
            other.formula = lambda place: formula(self._place_of(other, place))
        return other

    def _place_of(self, other: "Array", place: Place) -> Place:
        """Of an entry of this array in another shape."""
        if [n for n in self.shape if n != 1] == [n for n in other.shape if n != 1]:
            indices = (i for i, n in zip(place, other.shape, strict=True) if n != 1)
            return [0 if n == 1 else next(indices) for n in self.shape]
        rest, found = other.offset(place), []
        for length in reversed(self.shape):
            rest, index = divmod(rest, length)
            found.append(index)
        return found[::-1]

    def offset(self, place: Place) -> Index:
        offset: Index = 0
        for index, length in zip(place, self.shape, strict=True):
            offset = offset * length + index
        return offset


class Arrays:
    def __init__(self, small: int) -> None:
        self.code, self.small = Code(), small
        """An array of up to `small` entries is kept as scalars."""
        self.may_fuse = False
        """Whether the next array that is `made` can be a formula."""
        self.buffers: list[Buffer] = []
        self.busy: set[Buffer] = set()
        self.loops = 0
        """How many of the program's own loops are open."""
        self.longest: dict[int, int] = {}

    def at(self, array: Array, place: Place = ()) -> Scalar:
        if array.formula is not None:
            return array.formula(place)
        offset, entries = array.offset(place), array.entries
        if entries is None:
            assert array.buffer is not None
            name, pure = array.buffer.name, not array.buffer.is_writable
            return self.code.let(array.dtype, "{}[{}]", name, offset, pure=pure)
        if len(entries) == 1 or isinstance(offset, int):
            return entries[offset if isinstance(offset, int) and len(entries) > 1 else 0]
        return self.code.let(array.dtype, "{}[{}]", self.code.array(array.dtype, entries), offset)

    def put(self, array: Array, place: Place, x: Scalar) -> None:
        offset = array.offset(place)
        if array.buffer is not None:
            self.code.line("{}[{}] = {};", array.buffer.name, offset, x)
        else:
            assert array.entries is not None
            assert isinstance(offset, int)
            array.entries[offset] = x

    def blank(self, like: Value | Array, in_memory: bool = False) -> Array:
        if like.size <= self.small and not in_memory:
            return Array(like.shape, like.dtype, [constant(0, like.dtype)] * max(like.size, 1))
        free = (x for x in self.buffers if x not in self.busy)
        found = next((x for x in free if x.size == like.size and x.dtype == like.dtype), None)
        if found is None:
            self.buffers.append(found := Buffer(self.code.name("b"), like.dtype, like.size))
        self.busy.add(found)
        return Array(like.shape, like.dtype, None, found)

    def each(
        self, shape: Sequence[int], visit: Callable[[Place], None], rolled: bool = False
    ) -> None:
        """In row-major order. Over a small shape that is not `rolled`, the places are constants."""
        size = math.prod(shape)
        self.longest[self.loops] = max(self.longest.get(self.loops, 0), size)
        if size <= (1 if rolled else self.small):
            for place in itertools.product(*map(range, shape)):
                visit(place)
            return

        def nest(place: list[Index]) -> None:
            if len(place) == len(shape):
                visit(place)
            elif shape[len(place)] == 1:
                nest([*place, 0])
            else:
                with self.code.counting(shape[len(place)]) as index:
                    nest([*place, index])

        nest([])

    def made(self, like: Value | Array, entry: Callable[[Place], Scalar]) -> Array:
        if self.may_fuse and like.size > self.small:
            return Array(like.shape, like.dtype, formula=entry)
        array = self.blank(like)
        self.each(like.shape, lambda place: self.put(array, place, entry(place)))
        return array

    def folded(
        self,
        likes: Sequence[Value],
        starts: list[Scalar],
        shape: Sequence[int],
        step: Callable[[list[Scalar], Place, Place], list[Scalar]],
    ) -> list[Array]:
        """Arrays whose entries are each `step(totals, place, inner)`, repeated over `shape`."""
        work = math.prod(shape)
        rolled = work > self.small or work * likes[0].size > 8 * self.small
        arrays = [self.blank(like, rolled and like.size > 1) for like in likes]

        def entry(place: Place) -> None:
            totals = [self.code.variable(x.dtype, x) for x in starts] if rolled else list(starts)

            def visit(inner: Place) -> None:
                found = step(totals, place, inner)
                if rolled and work > 1:
                    self.code.assign(zip(totals, found, strict=True))
                else:
                    totals[:] = found

            self.each(shape, visit, rolled)
            for array, total in zip(arrays, totals, strict=True):
                self.put(array, place, total)

        self.each(likes[0].shape, entry, rolled)
        return arrays

    def copy(self, source: Array, target: Array) -> Array:
        flat, out = (x.reshaped((source.size,)) for x in (source, target))
        is_listed = target.buffer is None or (
            source.entries is not None and len(source.entries) > 1
        )
        rolled = not is_listed and source.size > 8
        self.each(flat.shape, lambda place: self.put(out, place, self.at(flat, place)), rolled)
        return target

    def scalars(self, array: Array) -> list[Scalar]:
        flat = array.reshaped((array.size,))
        return [self.at(flat, [k]) for k in range(array.size)]

    def trade(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        """Each target comes to point where its source does. No entry is copied."""
        places = list(sources)
        for k, target in enumerate(targets):
            if (source := places[k]) != target:
                self.code.line("trade({}, {});", source.name, target.name)
                places = [source if x == target else target if x == source else x for x in places]

    def declarations(self) -> tuple[list[str], int]:
        """Of the buffers, and the bytes of the workspace that holds those not on the stack."""
        lines, stack, workspace = [], 0, 0
        for buffer in sorted(self.buffers, key=lambda x: x.size * x.dtype.itemsize):
            kind, name, size = c_type(buffer.dtype), buffer.name, max(buffer.size, 1)
            length = -(-size * buffer.dtype.itemsize // 16) * 16
            if length <= min(_LARGEST_ON_STACK, _STACK_BYTES - stack):
                lines.append(f"{kind} {name}_entries[{size}], *{name} = {name}_entries;")
                stack += length
            else:
                lines.append(f"{kind}* {name} = ({kind}*)(workspace + {workspace});")
                workspace += length
        return lines, workspace
