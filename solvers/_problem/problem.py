"""A solve in the form that both passes work on: a real vector, and functions with no closures."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import barrier
from adjoint._tracing.settings import JaxSettings
from adjoint._trees import PyTree

from .._algebra.constraints import Constraints
from .._switches.field import Cells, Slope
from .._switches.search import Switches
from .clock import Clock
from .method import Control, Method
from .noise import Noise
from .norm import Leaves, Norm
from .options import marked_leaves, unmarked


class Instant(NamedTuple):
    """Which discontinuity is being crossed, and the points just to either side of it."""

    which: jax.Array
    t_before: jax.Array
    y_before: jax.Array
    t_after: jax.Array
    cells_before: Cells
    cells_after: Cells


Update = Callable[[jax.Array, jax.Array, Instant], jax.Array]
"""`(t, y, instant) -> y`."""


class Save(NamedTuple):
    """Which save time is being observed. One that a stopping event cut off was not `reached`."""

    number: jax.Array
    cells: Cells
    reached: jax.Array | bool


Observer = Callable[[jax.Array, jax.Array, Save], jax.Array]
"""`(t, y, save) -> what is saved in place of y`."""


class Conditions(Protocol):
    def __call__(self, t: jax.Array, y: jax.Array) -> jax.Array:
        """One value for each event."""

    def one(self, t: jax.Array, y: jax.Array, which: jax.Array) -> jax.Array: ...


class System(eqx.Module):
    """The equations. Each function is a pytree whose leaves are its parameters.

    Outside `Problem.per_sample`, those that differ across a batch are marked by `PerSample`.
    """

    field: Slope
    jump_times: jax.Array | None = None
    jump: Update | None = None
    conditions: Conditions | None = None
    react: Update | None = None
    """The update of the event that fired."""
    directions: tuple[int, ...] = eqx.field(default=(), static=True)
    stops: tuple[bool, ...] = eqx.field(default=(), static=True)
    observe: Observer | None = None
    noise: Noise | None = None
    extend: Callable[[jax.Array], jax.Array] | None = None
    """From the user's state to the vector, if a mass makes that longer."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that is fixed at trace time."""

    leaves: Leaves
    eps: float
    max_events: int
    dense: int
    seminorm: bool
    probed: bool
    samples: int | None
    throw: bool
    jax: JaxSettings
    anchors: int = 0
    replays: bool = False
    """Whether the solve may take more steps than the tape holds."""
    marches: bool = False
    """Whether `March` differentiates its fixed steps. `anchors` then counts single states."""
    progress: bool = False
    backend: str = "auto"
    backward_pass: Any = None
    """The `BackwardPass`, which is chosen as soon as the system has been traced."""
    scales_atol: bool = False
    """Whether `atol` is the default, which is relative to the size of the state."""
    has_default_rtol: bool = False
    rounds_times: bool = False
    """Whether the times were traced, so that rounding may have moved them unseen."""
    resolves_jumps: bool = False
    """Whether the forward steps close in on a jump of the field, as a derivative needs."""
    is_linear: bool = False
    """Whether the field is known to be linear in the state, though it may not look it."""
    split_over: tuple[Hashable, ...] = ()
    """Inside `shard_map`, the axes over which devices share one state, and so their steps."""

    @property
    def batch(self) -> bool:
        return self.samples is not None


class Start(NamedTuple):
    """The inputs that differ from sample to sample, except for the state. A batch may share
    one vector of times."""

    ts: jax.Array
    clock: Clock
    first_step: jax.Array | None
    resumed_at: jax.Array | None
    pending: jax.Array | None = None
    """The events that were due when the solve that this one resumes was stopped."""

    def first_piece(self) -> jax.Array:
        """A resumed solve starts after the jumps that the one before it ended with."""
        resumed = self.resumed_at is not None and self.resumed_at == self.ts[0]
        return self.clock.piece_at(self.clock.start, resumed)


class Adjustment(NamedTuple):
    """How one sample's tolerances differ from the problem's."""

    factor: jax.Array | None = None
    """On all of them, as far as the precision allows."""
    sizes: jax.Array | None = None
    """Of the state's entries, which the default `atol` is relative to."""


class Problem(eqx.Module):
    system: System
    start: Start
    forward: Control
    backward: Control
    settings: Settings = eqx.field(static=True)

    @property
    def clock(self) -> Clock:
        return self.start.clock

    @property
    def is_checked(self) -> bool:
        """Whether its derivatives look for jumps of the field that the search did not find."""
        structure = self.system.field.primal.structure
        rough = structure.rough
        if self.settings.is_linear:
            rough = [
                x for x in rough if not x.of_state and (self.norm.has_tangents or not x.is_entire)
            ]
        return bool(rough) and not self.switches.hidden and self.forward.fixed_step is None

    @property
    def may_have_layer(self) -> bool:
        """Whether the field can change steeply with the state."""
        rough = () if self.settings.is_linear else self.system.field.primal.structure.rough
        return any(x.of_state and not x.in_network for x in rough)

    @property
    def least_jump(self) -> jax.Array:
        """The smallest jump that they look for, relative to the field. Noise must not count."""
        return jnp.maximum(10 * self.backward.rtol, max(1e-6, 30 * self.system.field.primal.eps))

    @property
    def most_blur(self) -> jax.Array:
        """How much the field may change, relative to itself, as its inputs are rounded."""
        return jnp.maximum(3 * self.least_jump, max(3e-5, 10 * self.settings.eps**0.5))

    def strictness(self, h: jax.Array) -> jax.Array | float:
        """How much tighter than its tolerances a forward step of size `h` is held.

        Single precision's default suits a solve of a few dozen steps. Over hundreds the errors add
        up, and leave the gradient of an oscillator no digit.
        """
        is_single = 1e-10 < self.settings.eps < 1e-6 and self.system.field.primal.eps < 1e-6
        if not (is_single and self.settings.has_default_rtol) or self.forward.method.implicit:
            return 1.0
        steps = self.clock.span / jnp.maximum(h, jnp.finfo(h.dtype).tiny)
        return jnp.minimum(jnp.clip(steps / 20, 1, 4) ** 2, 10).astype(self.forward.rtol.dtype)

    def for_pass(self, taped: bool) -> "Problem":
        """With the times that every step reads computed once. A gradient reads a `taped` pass."""
        start, end, saves = barrier((self.clock.start, self.clock.end, self.clock.saves))
        clock = self.clock._replace(start=start, end=end, saves=saves)
        taped = taped and self.settings.anchors > 0 and self.settings.backward_pass.is_controlled
        resolves = self.is_checked and (taped or self.norm.has_tangents)
        settings = dataclasses.replace(self.settings, resolves_jumps=resolves)
        return dataclasses.replace(self, start=self.start._replace(clock=clock), settings=settings)

    @property
    def norm(self) -> Norm:
        size = self.system.field.primal.size
        return Norm(self.forward, self.backward, self.settings.leaves, size)

    @property
    def switches(self) -> Switches:
        return self.system.field.primal.switches

    @property
    def constraints(self) -> Constraints | None:
        return self.system.field.constraints

    def of_differential(self, x: jax.Array) -> jax.Array:
        """With zero for each algebraic entry. It may lack the vector's last tangents."""
        return (
            x if self.constraints is None else jnp.where(self.constraints.algebraic[: len(x)], 0, x)
        )

    @property
    def has_events(self) -> bool:
        return self.system.conditions is not None

    @property
    def has_breakpoints(self) -> bool:
        return self.has_jumps or self.has_events

    @property
    def has_jumps(self) -> bool:
        return self.system.jump_times is not None

    def taping_switches(self) -> "Problem":
        """With a tape that can hold what the switches need. The steps that end on one are beyond
        `max_steps`, and one that was searched for can be found again only going forward."""
        if not self.switches.size:
            return self
        anchors = self.settings.anchors or (0 if self.switches.traits.predicted.all() else 16)
        settings = dataclasses.replace(self.settings, anchors=anchors, replays=anchors > 0)
        return dataclasses.replace(self, settings=settings)

    def adjusted(self, adjustment: Adjustment) -> "Problem":
        (factor, sizes), forward = adjustment, self.forward
        if sizes is not None:
            forward = dataclasses.replace(forward, atol=forward.atol * sizes)
        if factor is None:
            return dataclasses.replace(self, forward=forward)

        def tighter(rules: Control) -> Control:
            least = jnp.minimum(rules.rtol, 64 * self.settings.eps)
            rtol = jnp.maximum(rules.rtol * factor, least)
            ratio = jnp.maximum(
                factor, jnp.min(jnp.where(rules.rtol > 0, least / rules.rtol, 1e-3))
            )
            return dataclasses.replace(rules, rtol=rtol, atol=rules.atol * ratio)

        return dataclasses.replace(self, forward=tighter(forward), backward=tighter(self.backward))

    def with_methods(self, change: Callable[[Method], Method]) -> "Problem":
        passes = self.forward, self.backward
        forward, backward = (dataclasses.replace(x, method=change(x.method)) for x in passes)
        return dataclasses.replace(self, forward=forward, backward=backward)

    def agreed(
        self, value: jax.Array, choose: Callable[..., jax.Array] = jax.lax.pmax
    ) -> jax.Array:
        """The same on all the devices that share the state."""
        return choose(value, self.settings.split_over) if self.settings.split_over else value

    def agreed_error(self, ratio: jax.Array) -> jax.Array:
        """By a sum, which unlike a maximum is sure to pass NaN on."""
        return jnp.sqrt(self.agreed(ratio**2, jax.lax.pmean)) if self.settings.split_over else ratio

    def per_sample(
        self,
        fn: Callable[..., PyTree],
        *mapped: PyTree,
        in_axes: PyTree = None,
        out_axes: PyTree = 0,
    ) -> PyTree:
        """`fn(problem, *mapped)`, for each sample if this is a batch."""
        if not self.settings.batch:
            return fn(self, *mapped)

        flags = marked_leaves(self.system)
        own, shared = eqx.partition(unmarked(self.system), flags)

        def one(start: Start, own: System, *mapped: PyTree) -> PyTree:
            system = eqx.combine(own, shared)
            return fn(dataclasses.replace(self, system=system, start=start), *mapped)

        times = 0 if self.start.ts.ndim == 2 else None
        axes = Start._make([times, times, 0, 0, 0])
        mapped_one = jax.vmap(
            one,
            (axes, 0, *(in_axes or [0] * len(mapped))),
            out_axes,
            axis_size=self.settings.samples,
        )
        return mapped_one(self.start, own, *mapped)
