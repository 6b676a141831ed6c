"""The workbench in real JupyterLab. One server, kernel and page serve every test."""

import json
import re
import runpy

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same
from tests.view.lab import FRESH
from tests.view.support import AWKWARD

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

SDPA = "n:scaled_dot_product_attention"


def test_apply_verify_and_undo_change_the_graph(notebook, bench):
    bench.choose("decompose_sdpa")
    expect(bench.box("g:layers.0").locator(".badge")).to_have_text("3")
    bench.press("Next match")
    assert "scaled_dot_product_attention" in bench.titles(".match.current")

    bench.press("Apply")
    assert "softmax" in bench.titles() and "scaled_dot_product_attention" not in bench.titles()
    expect(bench(".fxs-call")).to_have_text("s.apply(passes.decompose_sdpa)")
    expect(bench("[data-pass=decompose_sdpa] .fxs-count")).to_have_text("0")

    bench.press("Verify")
    expect(bench(".fxs-verdict")).to_contain_text("OK: 3 passed in 1 step")

    bench.press("Undo")
    assert "scaled_dot_product_attention" in bench.titles() and "softmax" not in bench.titles()
    assert notebook.run("print(len(s.steps), len(s.undone))") == "0 1"
    bench.press("Redo")
    assert "softmax" in bench.titles()


def test_groups_open_in_place_and_breadcrumbs_lead_back(bench):
    assert {"layers.0–2", "×3"} <= set(bench.titles())
    bench.toggle("g:layers.0")
    assert {"self_attn", "mlp", "layers.1–2", "norm"} <= set(bench.titles())
    bench.press("Fit").box("g:layers.0.mlp").dblclick()
    expect(bench(".fxs-crumb")).to_have_text(["TinyLlama", "layers.0", "mlp"])
    bench.press("mlp")
    assert "gate_proj · linear" in bench.titles() and "norm" not in bench.titles()
    bench.press("TinyLlama").toggle("g:layers.0")
    assert "layers.0–2" in bench.titles()


def test_search_jumps_to_a_node_and_the_inspector_describes_it(bench):
    bench.search("silu layers.1")
    expect(bench.box("n:silu_1")).to_be_in_viewport()
    inspector = bench(".fxs-inspector")
    for fact in ("bf16[2, 32, 384]", "(12288, 384, 1)", "layers.1.mlp", "F.silu(", "Std"):
        expect(inspector).to_contain_text(fact)
    bench.box("n:linear_13").click(modifiers=["Shift"])
    bench.settled().press("Make a rule")
    expect(bench(".fxs-skeleton")).to_contain_text(re.compile(r"aten\.silu.*mul.*linear", re.S))
    bench.press("Python", "tab")
    expect(bench(".fxs-source")).to_contain_text("silu_1 = torch.ops.aten.silu.default(linear_11)")


def test_the_camera_obeys_mouse_and_keys_and_the_notebook_does_not(notebook, bench):
    page, box = notebook.page, bench.box("g:norm").locator(".body")
    first, area = box.bounding_box(), bench(".fxs-canvas").first.bounding_box()
    page.mouse.move(area["x"] + 20, area["y"] + 20)
    page.mouse.down()
    page.mouse.move(area["x"] + 60, area["y"] + 50, steps=3)
    page.mouse.up()
    assert box.bounding_box()["x"] == pytest.approx(first["x"] + 40, abs=1)
    page.keyboard.press("+")
    assert box.bounding_box()["width"] == pytest.approx(first["width"] * 1.25, abs=1)

    page.keyboard.press("f")
    bench.box("n:embedding").click()
    for key in ("ArrowDown", "Enter", "d", "d", "a"):  # In a notebook, the last three edit cells.
        bench.settled()
        page.keyboard.press(key)
    assert "self_attn" in bench.settled().titles()
    assert page.locator(".jp-CodeCell .fxs").count() == 1


def test_preview_apply_one_and_compare(notebook, bench):
    bench.choose("decompose_sdpa").press("Next match").press("Next match").press("Preview")
    assert bench.titles(".removed") == ["scaled_dot_product_attention"]
    assert "softmax" in bench.titles(".added")
    bench.press("Apply one")
    expect(bench(".fxs-call")).to_contain_text("at='scaled_dot_product_attention_1'")
    expect(bench.box("n:softmax")).to_be_attached()
    bench.press("Fold all")
    assert [t for t in bench.titles() if "layers" in t] == ["layers.0", "layers.1", "layers.2"]

    bench.press("Compare")
    expect(bench.box(f"{SDPA}_1")).to_have_class(re.compile("removed"))
    expect(bench.box(f"{SDPA}_1")).to_be_in_viewport()
    assert "softmax" in bench.titles(".added")
    bench.press("Back to the graph").press("Copy the history as a script")
    script = notebook.page.evaluate("navigator.clipboard.readText()")
    assert notebook.run(f"{FRESH}{script}print(len(s.steps[0].sites))") == "1"
    bench.press("original")
    assert "layers.0–2" in bench.titles()


def test_the_view_keeps_its_place_when_a_cell_takes_a_step(notebook, bench):
    def place():
        box, frame = bench.box("n:silu_1").bounding_box(), bench.root.bounding_box()
        return box["x"] - frame["x"], box["y"] - frame["y"]

    bench.search("silu_1")
    notebook.page.wait_for_timeout(400)
    before = place()
    notebook.run("s.apply(passes.decompose_sdpa, within='layers.2');")
    expect(bench(".fxs-step")).to_have_text(["original", "decompose_sdpa×1"])
    assert place() == pytest.approx(before, abs=1)


def test_overlays_and_the_way_to_a_failure(notebook, bench):
    notebook.run(
        "@fxs.rule(pattern=lambda x: torch.nn.functional.silu(x))\n"
        "def wrong(x):\n"
        "    return x.relu()"
    )
    bench.choose("wrong")
    bench.root.get_by_label("Module", exact=True).select_option("layers.0.mlp")
    bench.press("Apply in").press("Verify")
    expect(bench.box("g:layers.0").locator(".badge")).to_have_text("1 failed")
    bench(".fxs-failure").click()
    assert bench.settled().titles(".failed.selected") == ["relu"]
    expect(bench.box("n:relu")).to_be_in_viewport()

    bench.press("Fold all").press("Profile")
    expect(bench.box("g:layers.1").locator(".badge")).to_have_text(re.compile(r"s · \d+%"))
    bench.press("Error")
    assert bench.titles(".heated") == ["layers.0"]
    notebook.run("del wrong")


def test_export_and_an_error_that_leaves_it_usable(notebook, bench, folder):
    def export(path):
        bench.press("Export").root.get_by_label("File").fill(path)
        bench.press("Save")

    export("missing/m.pt2")
    expect(bench.root.get_by_role("alert")).to_contain_text("Choose a file in a folder that exists")
    (folder / "m.pt2").write_text("precious")
    export("m.pt2")
    assert (folder / "m.pt2").read_text() == "precious"
    bench.press("Replace it")
    expect(bench(".fxs-call")).to_have_text("s.save('m.pt2')")
    assert (
        notebook.run("print(len(torch.export.load('m.pt2').graph.nodes) == len(llama.nodes))")
        == "True"
    )


GATED = "s = fxs.Surgery(lambda x: torch.nn.functional.silu(x) * x.sin(), torch.randn(2, 8)); s"


def test_optimize_makes_steps_that_can_be_undone(notebook):
    bench = notebook.show(
        "import pytest; from tests.view.support import ignore_the_clock\n"
        f"patches = pytest.MonkeyPatch(); ignore_the_clock(patches); {GATED}"
    )
    bench.press("Optimize").press("Run")
    expect(bench(".fxs-call")).to_have_text("s.optimize()")
    expect(bench(".fxs-step")).to_have_text(["original", "replace_with_triton×1"])
    expect(bench(".fxs-notice")).to_contain_text("Kept 1 of 1")
    assert "gated" in bench.titles() and "silu" in bench.press("Undo").titles()
    bench.press("Optimize").root.get_by_label("Admit FP8").check()
    expect(bench.press("Run")(".fxs-call")).to_have_text("s.optimize(lossy=True)")
    notebook.run("patches.undo()")


def test_the_export_menu_writes_source_and_a_pte_that_run(notebook, folder):
    bench = notebook.show(GATED)
    notebook.run("s.apply(passes.replace_with_triton);")
    x, field = torch.randn(2, 8), bench.root.get_by_label

    bench.press("Export")
    field("Only PyTorch's own operators").check()
    field("Format").select_option(".html")
    field("File").fill("gated.py")  # A typed name wins over the format that was chosen.
    expect(field("Format")).to_have_value(".py")
    expect(bench.press("Save")(".fxs-call")).to_have_text("s.save('gated.py', portable=True)")
    assert "import fxsurgery" not in (folder / "gated.py").read_text()
    assert_same(runpy.run_path(folder / "gated.py")["Model"]()(x), F.silu(x) * x.sin())

    runtime = pytest.importorskip("executorch.runtime").Runtime.get()
    bench.press("Export")
    field("Format").select_option(".pte")
    expect(bench.press("Save")(".fxs-notice")).to_have_text(f"Saved {folder / 'gated.pte'}")
    method = runtime.load_program(folder / "gated.pte").load_method("forward")
    assert_same(method.execute([x])[0], F.silu(x) * x.sin())


def test_long_work_shows_progress_and_can_be_cancelled(notebook):
    bench = notebook.show(
        FRESH + "delay = 0\n"
        "@fxs.rule(root=torch.ops.aten.linear)\n"
        "def slow(at):\n"
        "    time.sleep(delay)\n"
        "    return at.replace(torch.nn.functional.linear, *at.node.args)\n"
        "s"
    )
    bench.choose("slow")
    notebook.run("delay = 1")
    bench.button("Apply").click()
    expect(bench("progress")).to_have_attribute("value", re.compile(r"0\.\d"))
    bench.press("Cancel")
    expect(bench(".fxs-notice")).to_have_text("Applying slow was cancelled.")
    assert notebook.run("delay = 0; del slow; print(s.steps)") == "()"


def test_an_option_changes_the_matches_and_a_view_too_large_offers_a_smaller(notebook, bench):
    field = bench.choose("replace_with_triton").root.get_by_label("only", exact=True)
    field.fill("'attention'")
    field.press("Enter")
    expect(bench(".fxs-open .fxs-count")).to_have_text("3")
    expect(bench(".fxs-call")).to_have_text("s.find(passes.replace_with_triton(only='attention'))")

    notebook.run(
        "from fxsurgery.view.picture import layout\nmost, layout.MOST_BOXES = layout.MOST_BOXES, 32"
    )
    bench.press("Next match")
    expect(bench(".fxs-problem").first).to_contain_text("too many to lay out")
    assert "q_proj · linear" in bench.press("Show only self_attn").titles()
    notebook.run("layout.MOST_BOXES = most")


def test_two_workbenches_keep_to_themselves_in_either_theme(notebook, bench):
    other = notebook.show("t = fxs.Surgery(llama); t")
    other.toggle("g:layers.0").choose("decompose_sdpa").press("Apply")
    assert "layers.0–2" in bench.titles() and "layers.0–2" not in other.titles()
    expect(bench(".fxs-step")).to_have_count(1)
    notebook.set_theme("Dark")
    expect(bench.root).to_have_css("background-color", "rgb(29, 34, 43)")
    notebook.set_theme("Light")
    expect(bench.root).to_have_css("background-color", "rgb(255, 255, 255)")


def test_awkward_names_show_as_typed(notebook, browser, folder):
    bench = notebook.show(
        "from tests.view.support import awkward_model\n"
        "s = fxs.Surgery(*awkward_model()); s.bypass('relu_2'); s.verify(); s.save('r.html'); s"
    )
    names = [f"parts.{name}" for name in AWKWARD]
    bench.press("Undo")
    assert set(names) <= set(bench.titles())
    bench.search("<script>")
    expect(bench(".fxs-inspector h3")).to_have_text(names[2])
    expect(bench(".fxs-model b")).to_have_text("<img src=x onerror=alert(1)>")
    assert bench("script, img").count() == 0

    page = browser.new_page()
    page.goto((folder / "r.html").as_uri())
    assert all(name in page.locator("body").text_content() for name in names)
    assert page.locator("script, img").count() == 0
    page.close()


def test_a_saved_notebook_shows_its_latest_picture_without_a_kernel(notebook, bench, folder):
    still = notebook.page.locator("img[alt='The graph']")
    expect(still).to_be_hidden()
    first = still.get_attribute("src")
    bench.choose("decompose_sdpa").press("Apply one")
    expect(still).not_to_have_attribute("src", first)
    notebook.command("docmanager:save")

    saved = json.loads((folder / "surgery.ipynb").read_text())
    outputs = [output["data"] for cell in saved["cells"] for output in cell["outputs"]]
    assert "layers.1–2" in "".join(outputs[-1]["image/svg+xml"])
    (folder / "copy.ipynb").write_text(json.dumps(saved))
    notebook.clear()
    notebook.open_without_kernel("copy.ipynb")
    expect(still).to_be_visible()
    assert still.evaluate("image => image.decode().then(() => image.naturalHeight)") > 100
    notebook.command("application:close")
