"""The CUDA kernel's first use: builds it for this machine's cards, checks it, and loads it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from adjoint import __version__
from adjoint._gpu.admission import Admission, Unavailable, refuse_in_a_job
from adjoint._gpu.build import BuildError, Compiler, built_library, find_nvcc
from adjoint._gpu.cache import digest
from adjoint._gpu.cards import Card, local_cards
from adjoint._gpu.check import Verdict

from .._base.ffi import KernelUnavailable, register_handlers
from .._kernel.interface import Kernel
from ..cuda.backend import HANDLERS, SOURCES, CudaKernel
from . import self_check

_NAME = "circuits"


class _Build(NamedTuple):
    cards: dict[Card, str]
    library: Path
    kernel: CudaKernel


@dataclasses.dataclass
class FirstUse:
    """Each step is tried once in a process. Tests stand an emulation in for the card."""

    fallback: Kernel
    platform: str = "cuda"
    find_cards: Callable[[], dict[Card, str]] = local_cards
    find_compiler: Callable[[Iterable[int]], Compiler] = find_nvcc
    timed_qubits: int = 22
    """Large enough that launches do not set the time, and small beside any card's free memory."""
    _admission: Admission | None = dataclasses.field(default=None, init=False)

    @property
    def verdict(self) -> Verdict | None:
        """Once there is one. To ask for it builds nothing."""
        return self._admission.verdict if self._admission else None

    def find(self, insisted: bool) -> CudaKernel:
        """Unless `insisted`, the kernel must also have been faster than XLA."""
        try:
            refuse_in_a_job(insisted)
            if isinstance(build := self._build, str):
                raise KernelUnavailable(f"The CUDA kernel could not be built: {build}.")
            self._admission = self._admission or self._admission_of(build)
            self._admission.require(insisted)
        except Unavailable as error:
            raise KernelUnavailable(f"The CUDA kernel is not used, since {error}.") from None
        try:
            register_handlers(build.library, HANDLERS, self.platform)
        except (OSError, RuntimeError) as error:
            raise KernelUnavailable(f"The CUDA kernel does not load: {error}.") from None
        return (
            build.kernel if insisted else dataclasses.replace(build.kernel, fallback=self.fallback)
        )

    @functools.cached_property
    def _build(self) -> _Build | str:
        """A program may run on any of the cards, so one library and one plan must suit them all."""
        try:
            cards = self.find_cards()
            compiler = self.find_compiler([card.architecture for card in cards])
            library = built_library(_NAME, SOURCES, compiler)
        except (BuildError, OSError) as error:
            return str(error)
        kernel = CudaKernel(min(card.shared_bytes for card in cards), name=compiler.target)
        return _Build(cards, library, kernel)

    def _admission_of(self, build: _Build) -> Admission:
        # The plans and the check are written in Python, and the verdict depends on them too.
        scripts = [*sorted(SOURCES.parent.glob("*.py")), Path(self_check.__file__)]
        code = digest(b"".join(map(Path.read_bytes, scripts)))
        key = build.library.name, build.kernel, __version__, code
        arguments = build.library, build.kernel, self.platform, self.timed_qubits
        trial = functools.partial(self_check.compare, *arguments)
        return Admission(build.cards, self.platform, _NAME, key, trial)
