"""No click loses work, and the script makes the same graph again."""

import itertools

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes, progress
from fxsurgery.view.workbench.worker import Cancelled
from tests.view.support import Page

RULE = "@fxs.rule(pattern=lambda x: x.{}())\ndef swap(x):\n    return x.{}()\n"


@pytest.fixture
def s():
    return fxs.Surgery(lambda x: x.sin().cos() * 2, (torch.randn(2, 8),))


def cancelling(after=0):
    """A cancel that only checkpoints hear, once so many have passed."""
    passed = itertools.count()

    def check():
        if next(passed) >= after:
            raise Cancelled

    return progress.listening(lambda *_: None, check)


@pytest.mark.parametrize("suffix", [".pt2", ".py", ".json", ".html", ".svg"])
def test_a_cancelled_save_replaces_all_its_files_or_none(suffix, tmp_path):
    s = fxs.Surgery(torch.nn.Linear(2, 2).eval(), (torch.randn(2),))

    def save():
        saver = {".json": s.recipe, ".svg": fxs.draw(s.program)}.get(suffix, s)
        saver.save(tmp_path / f"m{suffix}")

    def files():
        return {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    save()
    old = files()
    s.replace("linear", lambda x, weight, bias: x + bias)
    for after in itertools.count():
        try:
            with cancelling(after):
                save()
            break
        except Cancelled:
            assert files() == old
    assert after > 0 and all(new != old[name] for name, new in files().items())


@pytest.mark.parametrize("call", ["verify", "profile", "optimize"])
def test_measuring_can_stop_between_its_reports_of_progress(s, call):
    s.bypass("sin")
    with pytest.raises(Cancelled), cancelling():
        getattr(s, call)()
    assert (len(s.steps), s.last_report, s.last_profile) == (1, None, None)


@pytest.mark.parametrize("name", ["X.PT2", "X.Py", "X.HTML"])
def test_a_suffix_may_have_capitals(s, name, tmp_path):
    assert s.save(tmp_path / name) == tmp_path / name
    assert name in [file.name for file in tmp_path.iterdir()]


def test_a_click_without_a_match_keeps_the_redo_history_and_a_call_records_its_step(s):
    s.bypass("sin")
    s.undo()
    page = Page(s).count("fuse_rope").send("apply")
    assert page.status["notice"]["text"].startswith("fuse_rope changes nothing, so no step")
    assert (len(s.steps), len(s.undone)) == (0, 1)
    s.apply(passes.fuse_rope)
    assert (len(s.steps), len(s.undone)) == (1, 0)


def notebook(s):
    variables = {"fxs": fxs, "torch": torch, "s": s}
    return Page(s, variables), variables


def replayed(page, variables):
    fresh = {**variables, "s": fxs.Surgery(variables["s"].original)}
    exec(page.history["script"], fresh)
    return fresh["s"].program


def test_the_script_replays_the_rule_that_ran_and_not_its_later_namesake(s):
    page, variables = notebook(s)
    page.cell(RULE.format("sin", "tanh")).count("swap").send("apply")
    page.cell(RULE.format("cos", "relu")).count("swap").send("apply")
    assert {"tanh", "relu"} <= set(s.program.nodes)
    assert not fxs.diff(s.program, replayed(page, variables))


def test_a_rule_whose_cell_ran_again_unchanged_keeps_its_name(s):
    page, _ = notebook(s)
    page.cell(RULE.format("sin", "tanh") + "s.apply(swap)").cell(RULE.format("sin", "tanh"))
    assert page.history["script"].endswith("\ns.apply(swap)\n")


@pytest.mark.parametrize(
    "cell",
    [
        "mine = fxs.rule(pattern=lambda x: x.sin())(lambda x: x.abs()); s.apply(mine)",
        RULE.format("sin", "tanh") + "other = swap; del swap; s.apply([other], at='sin')",
        "s.replace('sin', lambda x: x.exp()); s.insert_after('cos', torch.relu)",
        "s.set_argument('mul', 'other', float('inf'))",
        RULE.format("sin", "tanh")
        + "@fxs.make_pass\ndef mine(on=False): return [swap] * on\ns.apply(mine(on=True))",
    ],
)
def test_the_script_rebuilds_what_cells_did(s, cell):
    page, variables = notebook(s)
    page.cell(cell)
    assert s.diff() and not fxs.diff(s.program, replayed(page, variables))


def test_a_script_from_another_kernel_says_what_it_lacks(s):
    page, variables = notebook(s)
    script = page.cell("s.replace('sin', lambda x: x.exp())").history["script"]
    with pytest.raises(fxs.SurgeryError, match="Define it again"):
        exec(script.replace("kept('", "kept('another "), variables)
