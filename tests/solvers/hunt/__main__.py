"""Looks for a result that is neither right nor refused, in random systems. This is `make hunt`.

`switching` varies the system: its switches, its event and its tolerance. `expressions` varies the
way the field is written, under default tolerances.
"""

import argparse
import collections

import jax

from . import expressions, switching
from .trials import count, name_of, run

HUNTS = {name_of(hunt): hunt for hunt in (switching, expressions)}


def summarise(name, trials):
    print(f"\n{name}: {len(trials)} trials")
    for outcome, total in sorted(count(trials).items()):
        alike = [trial for trial in trials if trial.outcome == outcome]
        causes = collections.Counter(trial.cause for trial in alike if trial.cause)
        worst = max(trial.error for trial in alike)
        remark = dict(causes) or (f"the worst error is {worst:.2g} of the bound" if worst else "")
        print(f"{total:7} {outcome}  {remark}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.solvers.hunt", description=__doc__)
    parser.add_argument("--hunts", nargs="+", choices=HUNTS, default=HUNTS)
    parser.add_argument("--forms", type=int, nargs="+", help="their numbers, from 0 up")
    parser.add_argument("--draws", type=int, help="how many, for each form")
    parser.add_argument("--draw", type=int, nargs="+", help="run only these, and show the numbers")
    given = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    trials = collections.defaultdict(list)
    for name in given.hunts:
        hunt = HUNTS[name]
        seeds = given.draw or range(given.draws or hunt.DRAWS)
        for number in given.forms or range(hunt.FORMS):
            trials[name] += run(hunt, number, seeds, verbose=bool(given.draw))
            # Too many compiled programs exhaust the process's memory maps.
            jax.clear_caches()
    for name, found in trials.items():
        summarise(name, found)
    raise SystemExit(any("WRONG" in trial.outcome for found in trials.values() for trial in found))


if __name__ == "__main__":
    main()
