"""Every built-in pass on every awkward case: right, or refused with a reason."""

import pytest
import torch
from torch.utils import _pytree as pytree

from fxsurgery import passes
from tests.cases import CASES
from tests.passes.support import sqnr
from tests.support import assert_same, case_surgery, reloaded

_SDPA = {name: 1 for name in CASES if name.startswith("sdpa_")}
_IN_STRUCTURES = {"kv_cache_update": 1, "cond_branches": 1}
_GATES = [name for name in CASES if name.startswith("swiglu_")] + [
    "view_write_inside_match",
    "no_grad_block",
    "nested_outputs",
    "keyword_only_inputs",
    "zero_size_batch",
    "awkward_module_names",
]
# The number of matches on each case; none where a case is not named.
EXPECTED = {
    "decompose_sdpa": _SDPA | _IN_STRUCTURES,
    "replace_with_triton": _SDPA
    | _IN_STRUCTURES
    | dict.fromkeys(_GATES, 1)
    | {"sdpa_dropout": 0, "cond_branches": 2, "rmsnorm_functional": 1},
    "fuse_rms_norm": {name: 1 for name in CASES if name.startswith("rmsnorm_")}
    | {"rmsnorm_two_eps": 2},
    "fuse_rope": {},
    "merge_linears": {},
    "quantize_fp8": {name: 1 for name in CASES if name.startswith("linear_")}
    | dict.fromkeys(["sdpa_strided_odd_head", "no_grad_block", "tied_weights"], 1)
    | {"zero_size_batch": 1, "awkward_module_names": 4},
    "fuse_quant": {name: 1 for name in CASES if name.startswith("swiglu_fp8_")},
    "fuse_epilogue": {name: 1 for name in CASES if name.startswith("linear_")}
    | dict.fromkeys(["no_grad_block", "tied_weights", "zero_size_batch"], 1)
    | {"awkward_module_names": 1},
}


def check(actual, expected, case, lossy):
    if not (lossy or case == "sdpa_dropout"):
        assert_same(actual, expected)
        return
    for mine, theirs in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert torch.isfinite(mine).all()
        assert not (lossy and mine.numel()) or sqnr(mine, theirs) > 20


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("action", passes.BUILTIN.values(), ids=repr)
def test_right_or_refused(action, name):
    s, case = case_surgery(name), CASES[name]
    step = s.apply(action)
    assert all(refusal.reason and refusal.error is None for refusal in step.refusals), step
    if action.name in EXPECTED:
        assert len(step.matches) == EXPECTED[action.name].get(name, 0), step
    if not step.matches:
        assert step.refusals and s.program is s.original
        return
    assert (report := s.verify()).ok, report
    lossy = any(match.rule.accuracy == "lossy" for match in step.matches)
    (model, inputs), loaded = case.build(), reloaded(s)
    # The second call sees what the first wrote to buffers.
    for given in (inputs, case.other_inputs() if case.other_inputs else inputs):
        check(loaded(*given), model(*given), name, lossy)
