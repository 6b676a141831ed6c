"""In real JupyterLab: cancels, stray clicks, redefinitions, and kernels that are slow or gone."""

import re

import pytest

from tests.view import lab
from tests.view.lab import FRESH

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

SMALL = "s = fxs.Surgery(lambda x: (x.sin() * 2).cos().exp(), torch.randn(2, 8))\n"
WAIT = "from tests.view.support import wait_for\n"


def test_a_cancelled_export_leaves_the_old_file(notebook, folder):
    bench = notebook.show(
        f"{SMALL}{WAIT}save = s.save\n"
        "s.save = lambda *args, **options: wait_for('go') or save(*args, **options)\ns"
    )
    (folder / "old.pt2").write_text("precious")
    bench.press("Export").root.get_by_label("File").fill("old.pt2")
    bench.press("Save").button("Replace it").click()
    expect(bench(".fxs-working")).to_contain_text("Waiting for go")
    bench.button("Cancel").click()
    expect(bench(".fxs-working")).to_contain_text("Cancelling")
    (folder / "go").touch()
    expect(bench(".fxs-notice")).to_have_text("Saving was cancelled.")
    assert (folder / "old.pt2").read_text() == "precious"


def test_cancel_is_heard_while_a_cell_waits_and_names_a_compiler_in_its_way(notebook, folder):
    bench = notebook.show(
        f"{SMALL}{WAIT}inductor = {{'__name__': 'torch._inductor.fake', 'wait_for': wait_for}}\n"
        "compiling, verify = eval('lambda: wait_for(\"go\")', inductor), s.verify\n"
        "s.verify = lambda: compiling() or verify()\n"
        "s.bypass('sin'); s"
    )
    bench.button("Verify").click()
    expect(bench(".fxs-working")).to_contain_text("Waiting for go")
    for control in (bench.button("original"), bench.button("Undo"), bench.button("Compare")):
        expect(control).to_be_disabled()

    cell = notebook.start("print(s.last_report, len(s.steps))")
    notebook.page.wait_for_function(
        "window.jupyterapp.shell.currentWidget.sessionContext.session.kernel.status === 'busy'"
    )
    bench.button("Cancel").click()
    expect(bench(".fxs-working")).to_contain_text("Cancelling: waiting for a compiler")
    (folder / "go").touch()
    expect(bench(".fxs-notice")).to_have_text("Verifying was cancelled.")
    expect(cell.locator(".jp-OutputArea")).to_contain_text("None 1")


def test_a_click_that_changes_nothing_records_nothing(notebook):
    bench = notebook.show(
        f"{SMALL}again = fxs.rule(pattern=lambda x: x.sin(), name='again')(lambda x: (-x).sin())\ns"
    )
    bench.choose("again").button("Apply").dblclick()
    expect(bench.settled()(".fxs-step")).to_have_text(["original", "again×1"])
    bench.press("Undo").choose("fuse_rope")
    expect(bench.button("Apply")).to_have_count(0)

    field = bench.search("mul").root.get_by_label("other", exact=True)
    field.press("Enter")
    expect(bench(".fxs-notice")).to_have_text("other is 2 already.")
    assert notebook.run("del again; print(len(s.steps), len(s.undone))") == "0 1"


def test_two_made_rules_have_two_names_and_the_script_rebuilds_the_graph(notebook):
    bench = notebook.show(SMALL + "s")
    for node, name, function in (("sin", "my_rule", "tanh"), ("cos", "my_rule_2", "relu")):
        bench.search(node).press("Make a rule")
        text = bench(".fxs-skeleton").text_content()
        notebook.run(re.sub(r"return my_pattern.*", f"return x.{function}()", text))
        bench.choose(name).press("Apply")
    notebook.run("renamed = my_rule_2; del my_rule_2")
    source = bench.press("Script", "tab")(".fxs-source")
    expect(source).to_contain_text("s.apply(my_rule)\ns.apply(renamed)")
    replay = f"made, s = s.program, fxs.Surgery(s.original)\n{source.text_content()}"
    printed = notebook.run(f"{replay}print(bool(fxs.diff(made, s.program)), *s.program.nodes)")
    assert printed == "False x tanh mul relu exp output"
    notebook.run("del my_rule, renamed, my_pattern, my_pattern_2")


def test_a_preview_follows_a_redefined_helper(notebook):
    bench = notebook.show(
        f"{SMALL}def helper(x): return x.tanh()\n"
        "@fxs.rule(pattern=lambda x: x.sin())\n"
        "def helped(x): return helper(x)\ns"
    )
    assert bench.choose("helped").press("Preview").titles(".added") == ["tanh"]
    notebook.run("def helper(x): return x.relu()")
    expect(bench(".fxs-panes:not([inert]) .added > text.title")).to_have_text(["relu"])
    bench.press("Apply")
    notebook.run("def helper(x): return x.abs()")
    expect(bench.press("Script", "tab")(".fxs-source")).to_contain_text("Redefined since: helper")
    notebook.run("del helped")


def test_the_inspector_follows_an_edit_and_the_profile_an_undo(notebook):
    bench = notebook.show(SMALL + "s")
    field = bench.search("mul").root.get_by_label("other", exact=True)
    field.fill("3")
    field.press("Enter")
    expect(bench.settled()(".fxs-inspector")).to_contain_text("set_argument (step 0)")
    expect(field).to_have_value("3")

    headline = bench.press("Profile")("[data-card=time] .fxs-verdict")
    both = headline.text_content()
    bench.press("Undo")
    expect(headline).not_to_have_text(both)
    expect(bench(".fxs-later")).to_contain_text("set_argument")
    expect(bench.press("Inspect", "tab").root.get_by_label("other", exact=True)).to_have_value("2")
    bench.press("Bypass").press("Results", "tab")
    expect(bench("[data-card=time]")).to_contain_text("Out of date")


def test_a_workbench_whose_cell_still_runs_says_so_and_takes_no_change(notebook, folder):
    cell = notebook.start(f"{SMALL}{WAIT}s.bypass('sin'); display(s); wait_for('go')")
    bench = lab.Bench(cell.locator(".fxs"))
    expect(bench(".fxs-working")).to_contain_text("Waiting for the kernel")
    expect(bench.button("Undo")).to_be_disabled()
    (folder / "go").touch()
    assert "sin" in bench.press("Undo").titles()


def test_a_workbench_whose_script_loads_slowly_still_shows_what_clicks_do(notebook):
    bench = notebook.show(
        f"{SMALL}class Slow(fxs.Workbench):\n"
        "    _esm = 'await new Promise((go) => setTimeout(go, 2500));' + fxs.Workbench._esm\n"
        "s.bypass('sin'); Slow(s)"
    )
    assert "sin" in bench.press("Undo").titles()
    notebook.errors[:] = [text for text in notebook.errors if "anywidget" not in text]


def test_a_restart_is_told_and_the_first_workbench_may_come_from_a_script(notebook, folder):
    old = notebook.show(SMALL + "s")
    notebook.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(old.root.get_by_role("alert")).to_contain_text("The kernel has stopped or restarted")
    expect(old.button("Verify")).to_be_disabled()

    (folder / "begin.ipy").write_text(f"{lab.PRELUDE}{SMALL}display(s)")
    notebook.errors.clear()  # Those of the connection that the restart broke.
    bench = notebook.show("%run begin.ipy")
    expect(bench.press("Verify")(".fxs-verdict")).to_contain_text("OK")


def check_reopens_as_a_picture(notebook, name):
    notebook.open_without_kernel(name)
    outputs = notebook.page.locator(".jp-OutputArea:visible")
    expect(outputs.locator("img[alt='The graph']")).to_be_visible()
    expect(outputs).to_contain_text(re.compile("Loading widget|model not found"))
    expect(outputs).to_have_text("", use_inner_text=True)
    expect(outputs.locator("progress, .widget-hprogress")).to_have_count(0)
    notebook.command("application:close")


def test_a_saved_notebook_reopens_as_the_picture_alone(notebook, folder):
    cell = notebook.start(
        f"{WAIT}from fxsurgery.progress import progress\n"
        "with progress('Capturing', 2) as advance:\n"
        "    time.sleep(1.1); advance(); wait_for('go')\n"
        f"{FRESH}s"
    )
    expect(cell.locator(".jp-OutputArea")).to_contain_text("Capturing 1/2")
    (folder / "go").touch()
    lab.Bench(cell.locator(".fxs")).settled()
    notebook.command("docmanager:save")
    for name in ("beside_the_original.ipynb", "alone.ipynb"):
        (folder / name).write_bytes((folder / "surgery.ipynb").read_bytes())

    check_reopens_as_a_picture(notebook, "beside_the_original.ipynb")
    notebook.clear()
    check_reopens_as_a_picture(notebook, "alone.ipynb")
