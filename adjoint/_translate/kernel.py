"""The source of a whole kernel, around that of one sample."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jax.extend.mlir import ir

from . import arithmetic, control, indexing  # noqa: F401  (they register their rules)
from .arrays import Array, Buffer
from .code import c_type
from .graph import Untranslatable, read_module
from .lifetimes import find_lifetimes
from .writer import Writer

_FOLDER = Path(__file__).parent
_MOST_BUFFERS = 500
"""A CUDA kernel's arguments must fit in 4 KiB."""


class Kernel(NamedTuple):
    source: str
    """It takes a pointer to each operand, to each result, and to the workspaces, and serves any
    number of samples. entry.h has its two entry points."""
    lines: int
    workspace_bytes: int
    """For each thread. Its stack holds up to 4 KiB of arrays more."""
    longest_in_loop: int
    """The most entries that one operation goes over within a loop, which shows any copying."""


def translate(module: ir.Module, mapped: Sequence[bool]) -> Kernel:
    """The module, which this changes, is for one sample. The kernel's results lead with an axis of
    samples, and so do the operands that are `mapped`. Raises `Untranslatable`."""
    main, writer = read_module(module), Writer()
    find_lifetimes(main)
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
    return Kernel("\n".join(source), len(lines), workspace, writer.longest_in_loop)
