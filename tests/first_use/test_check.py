"""The check's own process, whatever becomes of it, and how long each verdict is kept."""

import functools
import os
import time

import pytest

from adjoint._gpu import check
from adjoint._gpu.cards import Card
from adjoint._gpu.check import CardBusy, Verdict

from . import trials

CARD = Card("H100", 90, 227 << 10, "13000")


def test_the_check_has_its_own_process_and_leaves_the_cards_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    verdict = check.run_apart(trials.report_settings, "cpu", "GPU-8f2e", tmp_path)
    process, settings = verdict.fault.split(" ", 1)
    assert int(process) != os.getpid()
    assert settings == "['false', None, 'GPU-8f2e']"
    assert (verdict.agrees, verdict.kernel_seconds, verdict.xla_seconds) == (True, 1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trial", "seconds", "fault"),
    [
        (trials.crash, 300, "status -9"),
        (functools.partial(trials.fail, "an illegal\naddress"), 300, "an illegal address"),
        (trials.hang, 1, "did not end in 1 s"),
    ],
    ids=["crash", "error", "hang"],
)
def test_a_check_that_does_not_finish_gives_the_cause(tmp_path, monkeypatch, trial, seconds, fault):
    monkeypatch.setattr(check, "_MOST_SECONDS", seconds)
    verdict = check.run_apart(trial, "cpu", "", tmp_path)
    assert (verdict.agrees, verdict.faster, verdict.is_final) == (None, False, False)
    assert fault in str(verdict)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "cause"), [("cpu", "RESOURCE_EXHAUSTED"), ("absent", "backend 'absent'")]
)
def test_a_card_that_is_full_or_does_not_start_gives_no_verdict(tmp_path, platform, cause):
    with pytest.raises(CardBusy, match=cause):
        check.run_apart(
            functools.partial(trials.fail, "RESOURCE_EXHAUSTED"), platform, "", tmp_path
        )


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """The verdict, if a check that ran now would end in `outcome`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def ask(outcome, card=CARD, key="build"):
        def run_apart(*_):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        monkeypatch.setattr(check, "run_apart", run_apart)
        return check.verdict_on(card, "0", "cpu", "test", key, trials.crash)

    return ask


FASTER, LATER = Verdict(True, "", 1.0, 2.0), Verdict(True, "", 3.0, 4.0)


@pytest.mark.parametrize(
    ("verdict", "lasts"),
    [
        (FASTER, True),
        (Verdict(False, "it differs"), True),
        (Verdict(True, "", 2.0, 1.0), False),
        (Verdict(None, "it crashed"), False),
    ],
    ids=["faster", "wrong", "slower", "crashed"],
)
def test_what_another_job_could_have_caused_is_kept_for_a_day(ask, monkeypatch, verdict, lasts):
    assert [ask(verdict), ask(LATER)] == [verdict, verdict]
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr("time.time", lambda: tomorrow)
    assert ask(LATER) == (verdict if lasts else LATER)


def test_a_busy_card_is_not_remembered(ask):
    with pytest.raises(CardBusy):
        ask(CardBusy())
    assert ask(FASTER) == FASTER


def test_a_verdict_is_for_one_build_card_driver_and_jax(ask, monkeypatch):
    ask(FASTER)
    assert ask(LATER, key="another build") == LATER
    assert ask(LATER, CARD._replace(name="H200")) == LATER
    assert ask(LATER, CARD._replace(driver="13010")) == LATER
    assert ask(LATER) == FASTER
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    assert ask(LATER) == LATER
