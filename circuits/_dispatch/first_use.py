"""The CUDA kernel's first use: builds it for this machine's cards, checks it, and loads it."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax

from adjoint import __version__
from adjoint._gpu.build import BuildError, Compiler, built_library, find_nvcc
from adjoint._gpu.cache import digest
from adjoint._gpu.cards import Card, local_cards
from adjoint._gpu.check import CardBusy, Trial, Verdict, verdict_on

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
    verdict: Verdict | None = None
    """Once there is one. Of several kinds of card, that of the one where the kernel did worst."""

    def find(self, insisted: bool) -> CudaKernel:
        """Unless `insisted`, the kernel must also have been faster than XLA."""
        if not insisted and jax.process_count() > 1:
            raise KernelUnavailable(
                "The processes of a job must all compile the same program, and their checks of the "
                'CUDA kernel could end differently. To use it, pass backend="native" in all.'
            )
        if isinstance(build := self._build, str):
            raise KernelUnavailable(f"The CUDA kernel could not be built: {build}.")
        if isinstance(verdict := self._verdict_apart, str):
            if not insisted:
                raise KernelUnavailable(
                    f"The CUDA kernel could not be checked, since a second process could not use "
                    f"the card: {verdict}. The next run tries again. If the card admits only one "
                    'process, pass backend="native".'
                )
            verdict = self._verdict_here
        self.verdict = verdict
        if not (verdict.agrees and (insisted or verdict.faster)):
            again = "" if verdict.is_final else " It is checked again after a day."
            raise KernelUnavailable(f"The CUDA kernel {verdict}.{again}")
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

    def _trial(self, build: _Build) -> Trial:
        arguments = build.library, build.kernel, self.platform, self.timed_qubits
        return functools.partial(self_check.compare, *arguments)

    @functools.cached_property
    def _verdict_apart(self) -> Verdict | str:
        build = self._build
        assert isinstance(build, _Build)
        # The plans and the check are written in Python, and the verdict depends on them too.
        scripts = [*sorted(SOURCES.parent.glob("*.py")), Path(self_check.__file__)]
        code = digest(b"".join(map(Path.read_bytes, scripts)))
        key = build.library.name, build.kernel, __version__, code
        try:
            verdicts = [
                verdict_on(card, selector, self.platform, _NAME, key, self._trial(build))
                for card, selector in build.cards.items()
            ]
        except (CardBusy, OSError) as error:
            return str(error)
        return min(verdicts, key=lambda verdict: (bool(verdict.agrees), verdict.faster))

    @functools.cached_property
    def _verdict_here(self) -> Verdict:
        build = self._build
        assert isinstance(build, _Build)
        # The caller may be in the middle of tracing or lowering a program, and a new thread is not.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(self._trial(build)).result()
