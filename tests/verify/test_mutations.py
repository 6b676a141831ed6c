"""The mutation benchmark, on a few of its rewrites."""

import pytest
import torch

from benchmarks.mutations import oracle
from benchmarks.mutations.corpus import REWRITES
from benchmarks.mutations.mutants import KINDS, mutants
from benchmarks.mutations.outcomes import outcomes

BY_NAME = {rewrite.name: rewrite for rewrite in REWRITES}


def test_each_kind_of_change_is_made():
    found = mutants("(x[0] - 2).to(F32).sum(dim=1) > y")
    assert set(found.values()) == set(KINDS)
    assert found["(x[0] - 2).to(F32).sum(dim=1) >= y"] == "comparison"


@pytest.mark.parametrize(
    ("change", "standing"),
    [(("d < 1.5", "d <= 1.5"), "right"), (("d < 1.5", "d < 3.0"), "wrong")],
)
def test_the_oracle_tells_a_change_that_matters(change, standing):
    rewrite = BY_NAME["Huber loss"]
    source = rewrite.new.replace(*change)
    assert oracle.judge(rewrite, source, "float32", as_kernel=False)[0] == standing


@pytest.mark.parametrize(
    ("name", "dtype", "as_kernels"),
    [
        ("masked mean", "bfloat16", False),
        ("int8 codes", "float32", False),
        ("unit length", "float32", True),
    ],
)
def test_verify_agrees_with_the_oracle(name, dtype, as_kernels):
    with torch.no_grad():
        found = list(outcomes(BY_NAME[name], dtype, as_kernels))
    assert sum(each.standing == "wrong" for each in found) >= 10
    assert [each for each in found if each.standing == ("right" if each.failure else "wrong")] == []
