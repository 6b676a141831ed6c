import runpy
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery.verify.report import VerificationError
from tests.support import case_surgery

MARKUP = '<img src=x onerror="alert(1)">\nraise SystemExit'


@pytest.fixture(scope="module")
def failed():
    @fxs.rule(root=torch.ops.aten.linear.default, name=MARKUP)
    def without_bias(at):
        bias = None if at.node.name == "linear_1" else at.args["bias"]
        return at.replace(F.linear, at.args["input"], at.args["weight"], bias)

    s = case_surgery("awkward_module_names")
    s.apply(without_bias)
    return s


def test_the_error_names_step_site_module_and_line(failed):
    with pytest.raises(VerificationError) as raised:
        failed.verify().raise_if_failed()
    assert isinstance(raised.value, AssertionError) and isinstance(raised.value, fxs.SurgeryError)
    for part in ("1 failed, 3 passed", "step 0", "at linear_1 in <b>&", "cases.py:", "layer(x)"):
        assert part in str(raised.value)


def test_names_stay_text(failed, tmp_path):
    report = failed.verify()
    for shown in (report, report.plot(), report.histogram("<b>&"), failed.profile()):
        page = ElementTree.fromstring(shown._repr_html_())
        assert "<img src=x" in "".join(page.itertext())
        assert not [element for element in page.iter() if element.tag.endswith("img")]
    script = report.failures[0].write_script(tmp_path / "it's.py")
    with pytest.raises(AssertionError, match="relative error"):
        runpy.run_path(str(script))


def test_the_plot_puts_the_failure_highest_and_rings_it(failed):
    circles = ElementTree.fromstring(failed.verify().plot().svg).findall("{*}circle")
    dots = [(float(c.get("cx")), float(c.get("cy"))) for c in circles if c.get("r") == "3"]
    (ring,) = [(float(c.get("cx")), float(c.get("cy"))) for c in circles if c.get("r") == "7"]
    assert dots == sorted(dots) and len(dots) == 4
    assert ring == dots[1] == min(dots, key=lambda dot: dot[1])


def test_a_histogram_is_found_by_verdict_site_node_or_module(failed):
    report = failed.verify()
    failure = report.failures[0]
    ways = (failure, failure.site, failure.site.root, "linear_1", "<b>&")
    assert len({report.histogram(way).svg for way in ways}) == 1
    assert report.histogram("linear").svg != report.histogram("linear_1").svg
    with pytest.raises(fxs.SurgeryError, match="Did you mean 'linear"):
        report.histogram("liner")


def test_a_script_needs_a_failure_and_a_place(failed, tmp_path):
    report = failed.verify()
    with pytest.raises(fxs.SurgeryError, match="Only a failed"):
        report.verdicts[0].write_script(tmp_path / "bug.py")
    for path in (tmp_path / "missing" / "bug.py", tmp_path / "bug.txt"):
        with pytest.raises(fxs.SurgeryError, match="Cannot write"):
            report.failures[0].write_script(path)
    assert not list(tmp_path.iterdir())


def test_no_steps():
    report = case_surgery("nested_outputs").verify()
    assert report.ok and "no site to check" in report.summary
    assert {output.max_abs for output in report.outputs} == {0}
    assert "output['again'][1][0]" in repr(report)


def test_the_script_for_an_insertion_fails_on_its_values(tmp_path):
    s = fxs.Surgery(lambda a: a.relu() + 1, (torch.ones(3),))
    s.insert_after("relu", lambda t: t * 2)
    script = s.verify().failures[0].write_script(tmp_path / "bug.py")
    assert "modules.py" not in script.read_text()
    with pytest.raises(AssertionError, match="relative error"):
        runpy.run_path(str(script))


def test_a_script_holds_branches_and_constants(tmp_path):
    def branching(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * torch.tensor([1.0, 2.0, 3.0])

    s = fxs.Surgery(lambda x: x.tanh(), (torch.ones(2, 3),))
    s.insert_after("tanh", branching)
    script = s.verify().failures[0].write_script(tmp_path / "bug.py")
    with pytest.raises(AssertionError, match="relative error"):
        exec(script.read_text(), {"__file__": str(script)})
