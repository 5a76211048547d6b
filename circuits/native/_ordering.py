"""Reorders a stage's passes so that several rotations, or diagonals, share one loop over a tile."""

from collections import defaultdict
from collections.abc import Sequence

from .._base.bits import bits_of
from .._gates.parts import Form, Kind
from .._plan.passes import Pass

_ROTATIONS_IN_A_PASS = 3
_LOOK_AHEAD = 64  # keeps the merging linear


def order_passes(
    passes: Sequence[Pass], table_bits: int, group_rotations: bool, quick: bool = False
) -> list[Pass]:
    """A chain such as RY, RZ is one dearer pass, or a share of two. This tries both ways."""
    options = [passes]
    if group_rotations and not quick and any(map(_splits, passes)):
        options.append([piece for one in passes for piece in _pieces(one)])
    ordered = [_Scheduler(option, table_bits, group_rotations).run() for option in options]
    return min(ordered, key=lambda option: sum(one.cost for one in option))


def _splits(one: Pass) -> bool:
    if one.kind != Kind.PAIR or len(one.blocks) == 1 or one.support.bit_count() > 1:
        return False
    turns = [block for block in one.blocks if block.kind != Kind.DIAGONAL]
    return len(turns) <= 2 and all(block.form in (Form.REAL, Form.IMAGINARY) for block in turns)


def _pieces(one: Pass) -> list[Pass]:
    return (
        [Pass(block.kind, [block], one.support) for block in one.blocks] if _splits(one) else [one]
    )


class _Scheduler:
    """Runs all else as soon as it is free to, and then the fuller of the two shared kinds."""

    def __init__(self, passes: Sequence[Pass], table_bits: int, group_rotations: bool) -> None:
        self.passes, self.table_bits, self.group_rotations = passes, table_bits, group_rotations
        self.followers: list[list[int]] = [[] for _ in passes]
        self.waits_for = [0] * len(passes)
        self.rotations: list[int] = []
        self.diagonals: list[int] = []
        self.others: list[int] = []
        last_mover: dict[int, list[int]] = defaultdict(list)
        readers: dict[int, list[int]] = defaultdict(list)
        for index, one in enumerate(passes):
            before, moves = [], one.moves
            for bit in bits_of(one.support):
                before += last_mover[bit]
                if moves >> bit & 1:
                    before += readers.pop(bit, ())
                    last_mover[bit] = [index]
                else:
                    readers[bit].append(index)
            for earlier in before:
                self.followers[earlier].append(index)
            self.waits_for[index] = len(before)
            if not before:
                self._queue(index)

    def _queue(self, index: int) -> None:
        one = self.passes[index]
        if one.kind == Kind.DIAGONAL:
            self.diagonals.append(index)
        else:
            (self.rotations if self.group_rotations and one.is_rotation else self.others).append(
                index
            )

    def run(self) -> list[Pass]:
        ordered = []
        while self.others or self.rotations or self.diagonals:
            table, support = ([], 0) if self.others else self._fullest_table()
            group = self.rotations[:_ROTATIONS_IN_A_PASS]
            if self.others:
                done = [self.others.pop()]
                ordered.append(self.passes[done[0]])
            elif group and (
                len(group) == _ROTATIONS_IN_A_PASS or not self._is_urgent(table, group)
            ):
                done = group
                del self.rotations[: len(group)]
                ordered.append(self._side_by_side(group))
            else:
                done = table
                self.diagonals[:_LOOK_AHEAD] = [
                    i for i in self.diagonals[:_LOOK_AHEAD] if i not in table
                ]
                blocks = [block for index in table for block in self.passes[index].blocks]
                ordered.append(Pass(Kind.DIAGONAL, blocks, support))
            for index in done:
                for follower in self.followers[index]:
                    self.waits_for[follower] -= 1
                    if not self.waits_for[follower]:
                        self._queue(follower)
        return ordered

    def _is_urgent(self, table: list[int], group: list[int]) -> bool:
        """Whether the table should go before a group of rotations that is not yet full."""
        holds_up = sum(bool(self.followers[index]) for index in table)
        return holds_up / self.table_bits > len(group) / _ROTATIONS_IN_A_PASS

    def _fullest_table(self) -> tuple[list[int], int]:
        """Diagonals that hold up a later pass come first, then those that add the fewest bits."""
        left = {index: self.passes[index].support for index in self.diagonals[:_LOOK_AHEAD]}
        table: list[int] = []
        support = 0
        while left:
            best = min(
                left, key=lambda i: (not self.followers[i], (left[i] & ~support).bit_count())
            )
            table.append(best)
            support |= left.pop(best)
            left = {
                i: bits
                for i, bits in left.items()
                if (bits | support).bit_count() <= self.table_bits
            }
        return table, support

    def _side_by_side(self, group: list[int]) -> Pass:
        if len(group) == 1:
            return self.passes[group[0]]
        blocks = [self.passes[index].blocks[0] for index in group]
        return Pass(Kind.PAIR, blocks, sum(block.targets for block in blocks), side_by_side=True)
