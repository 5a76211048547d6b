"""Orders gates so that each wire leaves |0> as late as possible.

A wire that is still in |0> is said to sleep, and need not be stored. Gates that run while `k` wires
sleep act on a state that is `2^k` times smaller. In a shallow circuit, that is most of the gates.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from .._base.bits import bits_of
from .._gates.parts import Kind
from .blocks import Block
from .stages import Footprint, Stage

_MOST_ASLEEP = 4
# A cut must promise to save this share of the work.
_LEAST_SAVING = 0.1

Planner = Callable[[Sequence[Footprint]], list[Stage]]


def without_swaps(blocks: Sequence[Block]) -> list[Block]:
    """A swap renames the wires of all before it. It so reaches |0...0>, where it does nothing."""
    names: dict[int, int] = {}
    renamed, end = [], len(blocks)
    while end:
        if end >= 3 and blocks[end - 1].kind == Kind.FLIP and _is_swap(*blocks[end - 3 : end]):
            a, b = bits_of(blocks[end - 1].support)
            names[a], names[b] = names.get(b, b), names.get(a, a)
            end -= 3
        else:
            end -= 1
            renamed.append(
                blocks[end].moved(lambda bit: names.get(bit, bit)) if names else blocks[end]
            )
    return renamed[::-1]


def _is_swap(first: Block, second: Block, third: Block) -> bool:
    """Three CNOTs, the middle one the other way round."""
    return (
        all(b.kind == Kind.FLIP and b.controls == b.control_values for b in (first, second, third))
        and first.support.bit_count() == 2
        and first.targets == second.controls == third.targets
        and first.controls == second.targets == third.controls
    )


def plan_phases(
    footprints: Sequence[Footprint],
    plan: Planner,
    cost: Callable[[Sequence[Footprint], list[Stage]], float],
    cuts: int,
) -> list[list[Stage]]:
    """At most `cuts + 1` phases of stages, each on more wires than the one before.

    An operation wakes the bits that it `needs`. `cost` prices stages on a state of fixed size.
    """
    whole = plan(footprints)
    if not cuts or not whole:
        return [whole]
    whole_cost, total = cost(footprints, whole), sum(one.worth for one in footprints)
    best_cost, best = (1 - _LEAST_SAVING) * whole_cost, None
    for asleep, (early, late) in enumerate(_splits(footprints), 1):
        early_share = sum(footprints[i].worth for i in early) / total
        if early_share < _LEAST_SAVING:
            break
        late_footprints = [footprints[i] for i in late]
        stages = plan(late_footprints)
        estimate = cost(late_footprints, stages) + whole_cost * early_share / 2**asleep
        if estimate < best_cost:
            best_cost, best = estimate, (early, _renumbered(stages, late))
    if best is None:
        return [whole]
    early, last = best
    phases = plan_phases([footprints[i] for i in early], plan, cost, cuts - 1)
    return [*(_renumbered(phase, early) for phase in phases), last]


def _renumbered(stages: list[Stage], numbers: list[int]) -> list[Stage]:
    return [Stage(bits, [numbers[member] for member in members]) for bits, members in stages]


def _splits(footprints: Sequence[Footprint]) -> Iterator[tuple[list[int], list[int]]]:
    """What can and cannot run while one bit sleeps, then two, and so on, chosen greedily."""
    pasts = _awake_before(footprints)
    worth: dict[int, float] = defaultdict(float)
    woken = asleep = 0
    for past, footprint in zip(pasts, footprints, strict=True):
        worth[past] += footprint.worth
        woken |= past
    for _ in range(min(_MOST_ASLEEP, woken.bit_count())):
        asleep = max(
            (asleep | 1 << bit for bit in bits_of(woken & ~asleep)),
            key=lambda bits: sum(value for past, value in worth.items() if not past & bits),
        )
        yield (
            [i for i, past in enumerate(pasts) if not past & asleep],
            [i for i, past in enumerate(pasts) if past & asleep],
        )


def _awake_before(footprints: Sequence[Footprint]) -> list[int]:
    """For each operation, the bits woken by it and by all that must run before it."""
    by_movers: dict[int, int] = defaultdict(int)
    by_anyone: dict[int, int] = defaultdict(int)
    pasts = []
    for moves, support, needs, _ in footprints:
        past, bits = needs, bits_of(support)
        for bit in bits:
            past |= (by_anyone if moves >> bit & 1 else by_movers)[bit]
        for bit in bits:
            by_anyone[bit] |= past
            if moves >> bit & 1:
                by_movers[bit] |= past
        pasts.append(past)
    return pasts
