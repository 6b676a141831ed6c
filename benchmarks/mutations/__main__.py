"""How many wrong rewrites verification catches, of those that one small change makes of right ones.

    python -m benchmarks.mutations                 # each mutant as a rule
    python -m benchmarks.mutations --kernels       # each as a kernel whose reference is right
    python -m benchmarks.mutations --only norm     # rewrites with that in their name

The exit status is 1 if a right rewrite fails, or under 99% of the wrong rules are caught.
"""

from __future__ import annotations

import argparse
from collections import Counter

import torch

from benchmarks.mutations.corpus import REWRITES
from benchmarks.mutations.mutants import KINDS
from benchmarks.mutations.outcomes import outcomes
from fxsurgery.display.table import Table

LEAST_CAUGHT = 0.99


def main(only: str, as_kernels: bool) -> bool:
    found = [
        outcome
        for rewrite in REWRITES
        if only in rewrite.name
        for dtype in rewrite.dtypes
        for outcome in outcomes(rewrite, dtype, as_kernels)
    ]
    if not found:
        raise SystemExit(
            f"No rewrite has {only!r} in its name. See benchmarks/mutations/corpus.py."
        )
    right, wrong, rest = (
        [each for each in found if each.standing == standing]
        for standing in ("right", "wrong", "undecided")
    )
    lists = {
        "False alarm": [each for each in right if each.failure],
        "Missed": [each for each in wrong if not each.failure],
    }
    for title, listed in lists.items():
        for each in listed:
            source = each.source.replace("\n", "; ")
            print(
                f"{title}: {each.name}, {each.kind}: {source}\n    {each.witness or each.failure}"
            )
    made, caught = Counter(e.kind for e in wrong), Counter(e.kind for e in wrong if e.failure)
    rows = [(kind, made[kind], caught[kind]) for kind in KINDS]
    print(Table("\nMutants", ("change", "wrong", "caught"), rows, ["wrong", "caught"]))
    share = caught.total() / (len(wrong) or 1)
    print(
        f"\nverify catches {caught.total()} of {len(wrong)} wrong rewrites ({share:.1%}), with "
        f"{len(lists['False alarm'])} false alarms on {len(right)} right ones. It fails "
        f"{sum(bool(each.failure) for each in rest)} of the {len(rest)} that differ by about a "
        f"rounding. CPU, torch {torch.__version__}."
    )
    return (as_kernels or share >= LEAST_CAUGHT) and not lists["False alarm"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", default="", metavar="WORD")
    parser.add_argument("--kernels", action="store_true")
    options = parser.parse_args()
    with torch.no_grad():
        raise SystemExit(not main(options.only, options.kernels))
