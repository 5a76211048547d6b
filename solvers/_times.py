"""The save and jump times of a solve, checked and in the precision that it runs in."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from adjoint._trees import PyTree

from ._problem.checks import known, require
from ._problem.clock import endless
from ._problem.flattening import Flattening
from ._problem.options import Jumps, Times, is_per_sample, unmarked

_COARSEST_TIME = 1e-2
"""How far rounding may move a time, as a share of the solve: 100 default tolerances in float32."""


def checked_times(
    ts: Times, jumps: Jumps | None, flattening: Flattening, samples: int | None, may_stop: bool
) -> tuple[jax.Array, np.ndarray | None]:
    """The times, and the same numbers in NumPy if they are known."""
    values, ts = known(ts), _as_times(ts)
    fits = ts.ndim == 1 or (ts.ndim == 2 and len(ts) == samples)
    if not fits or not ts.shape[-1] or ts.dtype.kind not in "fiu":
        per_sample = "" if samples is None else f", or such a row for each of the {samples} samples"
        raise ValueError(
            f"ts is {ts.dtype} of shape {ts.shape}. Give a vector of real times that begins with "
            f"the start{per_sample}."
        )
    if values is not None:
        _check_sorted(values, may_stop)
    dtypes = [ts.dtype]
    if jumps is not None:
        times, is_own = _as_times(unmarked(jumps.times)), is_per_sample(jumps.times)
        if times.ndim > 1 + is_own:
            raise ValueError(
                f"The jump times have the shape {times.shape}. Give a vector, or in a batch a "
                "PerSample of one for each sample."
            )
        if is_own:
            ts = jnp.broadcast_to(ts, (len(times), ts.shape[-1]))
            values = None if values is None else np.broadcast_to(values, ts.shape)
        require("A jump time", jumps.times, lambda t: ~np.isnan(t), "Use inf for never.")
        dtypes.append(times.dtype)
    dtype = jnp.result_type(flattening.dtype, *(d for d in dtypes if d.kind == "f"))
    if values is None:
        cast = _cast_or_nan(ts, dtype)
        return _bounded(cast) if may_stop else cast, None
    _check_resolved("ts", values, values, dtype)
    if jumps is not None and (given := known(unmarked(jumps.times))) is not None:
        _check_resolved("The jump times", given, values, dtype)
    rounded = values if values.dtype.kind in "iu" else values.astype(ts.dtype)
    rounded = _bounded(rounded.astype(dtype))
    return jnp.asarray(rounded), rounded


def _bounded(ts: PyTree) -> PyTree:
    """With a number in the place of a last time of infinity."""
    xp, count = np if isinstance(ts, np.ndarray) else jnp, ts.shape[-1]
    is_last = np.broadcast_to((np.arange(count) == count - 1) & (count > 1), ts.shape)
    return xp.where(xp.isinf(ts) & is_last, xp.sign(ts) * endless(ts), ts).astype(ts.dtype)


def _as_times(times: Times) -> jax.Array:
    """Known integers may be too large for JAX's own, which would wrap them round."""
    values = known(times)
    if values is None or values.dtype.kind not in "iu":
        return jnp.asarray(times)
    return jnp.zeros(values.shape, int)


def _check_resolved(name: str, times: np.ndarray, ts: np.ndarray, dtype: DTypeLike) -> None:
    """Rounding moves a late time further than an early one, and may swallow a short solve."""
    times, ts = times.astype(float), ts.astype(float)
    inside = times[(times >= ts.min()) & (times <= ts.max()) & np.isfinite(times)]
    spans = np.abs(ts[..., -1] - ts[..., 0])
    span = spans[spans > 0].min(initial=np.inf)
    shifts = np.abs(inside.astype(dtype) - inside)
    if np.any(shifts > _COARSEST_TIME * span):
        worst = inside[np.argmax(shifts)]
        raise ValueError(
            f"{name} cannot be held in {np.dtype(dtype)}: {worst:.17g} would move by "
            f"{shifts.max():.3g}, in a solve of length {span:.3g}. Measure the times from the "
            "start, or use float64."
        )


def _cast_or_nan(ts: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`_check_resolved`, for traced integers."""
    cast = ts.astype(dtype)
    if ts.dtype.kind == "f":
        return cast
    span = jnp.abs(ts[..., -1:] - ts[..., :1]).astype(dtype)
    shifts = jnp.abs(cast.astype(ts.dtype) - ts).astype(dtype)
    return jnp.where((shifts > _COARSEST_TIME * span) & (span > 0), jnp.nan, cast)


def _check_sorted(ts: np.ndarray, may_stop: bool) -> None:
    ts = _bounded(ts.astype(float)) if may_stop else ts.astype(float)
    for index in np.argwhere(~np.isfinite(ts))[:1].tolist():
        raise ValueError(
            f"ts{index} is {ts[*index]}. Every time must be finite, but for the last of a solve "
            "that has an event to stop it."
        )
    wrong_way = np.diff(ts) * np.where(ts[..., -1:] < ts[..., :1], -1, 1) < 0
    for *sample, i in np.argwhere(wrong_way)[:1].tolist():
        raise ValueError(
            f"ts is not sorted: ts{[*sample, i]} is {ts[*sample, i]} and ts{[*sample, i + 1]} is "
            f"{ts[*sample, i + 1]}. Sort the times, in increasing or decreasing order."
        )
