"""The source of a whole kernel, around that of one sample."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jax.extend.mlir import ir

from . import arithmetic, control, indexing  # noqa: F401  (they register their rules)
from .arrays import Array, Buffer
from .code import c_type
from .graph import Block, Untranslatable, read_module
from .lifetimes import find_lifetimes
from .writer import TooLong, Writer

_FOLDER = Path(__file__).parent
_STYLES = (64, 7000), (8, 16000)
"""The largest array that is kept as scalars, and the most operations. Scalars run fastest, but the
time to compile them grows faster than their number, so a longer program gets more loops."""
_MOST_BUFFERS = 500
"""A CUDA kernel's arguments must fit in 4 KiB."""


class Kernel(NamedTuple):
    source: str
    """It takes a pointer to each operand, to each result, and to the workspaces, and serves any
    number of samples. entry.h has its two entry points."""
    lines: int
    workspace_bytes: int
    """For each thread. Its stack holds up to 4 KiB of arrays more."""
    longest: dict[int, int]
    """By depth in loops, the most entries that one operation goes over. It shows any copying."""


def translate(module: ir.Module, mapped: Sequence[bool]) -> Kernel:
    """The module, which this changes, is for one sample. The kernel's results lead with an axis of
    samples, and so do the operands that are `mapped`. Raises `Untranslatable`."""
    find_lifetimes(main := read_module(module))
    for small, longest in _STYLES[:-1]:
        with contextlib.suppress(TooLong):
            return _write(main, Writer(small, longest), mapped)
    return _write(main, Writer(*_STYLES[-1]), mapped)


def _write(main: Block, writer: Writer, mapped: Sequence[bool]) -> Kernel:
    values, count = [*main.arguments, *main.results], len(main.arguments)
    if len(values) >= _MOST_BUFFERS:
        raise Untranslatable(f"has {len(values)} arrays as operands and results")
    pointers, arrays = [], []
    for k, x in enumerate(values):
        kind = "const " * (k < count) + c_type(x.dtype)
        stride = x.size * (k >= count or mapped[k])
        pointers.append(f"{kind}* __restrict__ a{k} = ({kind}*)buffers[{k}] + sample * {stride};")
        arrays.append(Array(x.shape, x.dtype, None, Buffer(f"a{k}", x.dtype, x.size, False)))
    for found, result in zip(writer.run(main, arrays[:count]), arrays[count:], strict=True):
        writer.copy(found, result)
    lines, (buffers, workspace) = writer.code.needed_lines(), writer.declarations()
    source = [
        (_FOLDER / "prelude.h").read_text(),
        f"const i64 kBuffers = {len(values) + 1}, kWorkspaceBytes = {workspace};",
        "DEVICE void run_sample(void* const* buffers, i64 sample, char* workspace) {",
        *(*pointers, *buffers, *lines, "}"),
        (_FOLDER / "entry.h").read_text(),
    ]
    return Kernel("\n".join(source), len(lines), workspace, writer.longest)
