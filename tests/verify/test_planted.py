import subprocess
import sys

import pytest

import fxsurgery as fxs
from fxsurgery.verify.verification import verify
from tests.verify import planted
from tests.verify.planted import BUGS


def right_then_wrong(bug):
    s = fxs.Surgery(planted.specimen())
    part = bug.part.__name__
    s.apply(planted.right_rule(bug.part, bug.in_kernel), within=f"layers.0.{part}")
    s.apply(planted.wrong_rule(bug), within=f"layers.1.{part}")
    assert [len(step.sites) for step in s.steps] == [1, 1], s.steps
    return s, verify(s.original, s.steps, device="cpu")


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_caught_at_its_site_and_its_right_twin_passes(name):
    bug = BUGS[name]
    s, report = right_then_wrong(bug)
    assert [verdict.status for verdict in report.verdicts] == ["passed", "failed"], report
    (failure,) = report.failures
    assert (failure.step, failure.site) == (1, s.steps[1].sites[0])
    assert failure.module == f"layers.1.{bug.part.__name__}"
    assert failure.source.file == planted.__file__
    assert failure.reason.startswith("computed" if bug.in_kernel else "not the same function")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("clamp missing", "NaN or infinity is misplaced"),
        ("length baked in", "the relative error is over"),
        ("kernel: last tile unwritten", "the relative error is over"),
        ("kernel: input overwritten", "an input was overwritten"),
    ],
)
def test_the_script_shows_the_failure(name, complaint, tmp_path):
    _, report = right_then_wrong(BUGS[name])
    script = report.failures[0].write_script(tmp_path / "bug.py")
    with pytest.raises(AssertionError, match=complaint):
        exec(compile(script.read_text(), script, "exec"), {"__file__": str(script)})


def test_the_script_needs_only_torch_and_passes_once_the_bug_is_fixed(tmp_path):
    _, report = right_then_wrong(BUGS["eps x10"])
    script = report.failures[0].write_script(tmp_path / "bug.py")
    text = script.read_text()
    assert "import fxsurgery" not in text
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert "AssertionError: the relative error is over" in ran.stderr
    exec(text.replace(repr(10 * planted.EPS), repr(planted.EPS)), {"__file__": str(script)})
