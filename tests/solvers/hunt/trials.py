"""What the hunts share: the record of a trial, and the loop over the draws of a form.

A hunt is a module with `describe(number)` and `trial(number, seed)`. The number picks a *form*: all
that needs a new compilation. The seed picks a *draw*: the numbers that the program is given.
"""

import collections
from typing import NamedTuple


class Trial(NamedTuple):
    outcome: str
    """It starts with "right", "refused", "slides" or "WRONG"."""
    error: float = 0
    """In units of the hunt's bound."""
    cause: str = ""
    details: str = ""


def name_of(hunt):
    return hunt.__name__.rpartition(".")[2]


def run(hunt, number, seeds, verbose=False):
    """The trials of one form. Each that is wrong or refused is printed, with flags to rerun it."""
    print(f"\n{name_of(hunt)} form {number}: {hunt.describe(number)}", flush=True)
    trials = [hunt.trial(number, seed) for seed in seeds]
    for seed, trial in zip(seeds, trials, strict=True):
        if verbose or trial.outcome.startswith(("WRONG", "refused")):
            flags = f"--hunts {name_of(hunt)} --forms {number} --draw {seed}"
            print(f"  {flags}: {trial.outcome} ({trial.cause or f'{trial.error:.2g} bounds'})")
        if verbose:
            print(trial.details)
    print(f"  {dict(count(trials))}", flush=True)
    return trials


def count(trials):
    return collections.Counter(trial.outcome for trial in trials)
