"""Decides from its checks on the cards whether a kernel may run."""

import concurrent.futures
import dataclasses
import functools

import jax

from .cards import Card
from .check import CardBusy, Trial, Verdict, verdict_on


class Unavailable(RuntimeError):
    """A kernel cannot be used here. The message completes "since", and gives the remedy."""


def refuse_in_a_job(insisted: bool) -> None:
    if not insisted and jax.process_count() > 1:
        raise Unavailable(
            "the processes of a job must all compile one program, and their checks of the kernel "
            'could end differently. To use it, pass backend="native" in all'
        )


@dataclasses.dataclass
class Admission:
    """Each check is tried once in a process. The fields are the arguments of `verdict_on`."""

    cards: dict[Card, str]
    platform: str
    name: str
    key: object
    trial: Trial
    verdict: Verdict | None = None
    """Once there is one. Of several kinds of card, that of the one where the kernel did worst."""

    def require(self, insisted: bool) -> None:
        """Unless `insisted`, the kernel must also have been faster than XLA."""
        if isinstance(verdict := self._verdict_apart, str):
            if not insisted:
                raise Unavailable(
                    f"a second process could not use the card to check the kernel: {verdict}. The "
                    "next run tries again. If the card admits only one process, pass "
                    'backend="native"'
                )
            verdict = self._verdict_here
        self.verdict = verdict
        if not (verdict.agrees and (insisted or verdict.faster)):
            again = "" if verdict.is_final else ". It is checked again after a day"
            raise Unavailable(f"the kernel {verdict}{again}")

    @functools.cached_property
    def _verdict_apart(self) -> Verdict | str:
        try:
            verdicts = [
                verdict_on(card, selector, self.platform, self.name, self.key, self.trial)
                for card, selector in self.cards.items()
            ]
        except (CardBusy, OSError) as error:
            return str(error)
        return min(verdicts, key=lambda verdict: (bool(verdict.agrees), verdict.faster))

    @functools.cached_property
    def _verdict_here(self) -> Verdict:
        # The caller may be in the middle of tracing or lowering a program, and a new thread is not.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(self.trial).result()
