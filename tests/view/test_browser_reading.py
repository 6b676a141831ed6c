"""In real JupyterLab: what the picture, the lists and the results say, and that it all fits."""

import json
import re

import pytest

from fxsurgery.cli.lab import command_for
from tests.view.support import shared

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

SUPPORT = "from tests.view import support\n"
# Whether the last letter of an element's text lies inside the element.
END_SHOWS = """(element) => {
    const text = element.querySelector("bdi").firstChild, range = document.createRange();
    range.setStart(text, text.length - 1);
    range.setEnd(text, text.length);
    const [letter, box] = [range, element].map((each) => each.getBoundingClientRect());
    const cut = element.scrollWidth > element.clientWidth;
    return cut && box.left <= letter.left && letter.right <= box.right + 1;
}"""


def test_calls_ties_sizes_and_branches_are_shown_as_they_are(notebook):
    bench = notebook.show(SUPPORT + "s = support.shared(); s")
    expect(bench.box("g:layer")).to_contain_text("calls 1–3 of one module")
    bench.search("relu_1")
    assert bench.titles().count("relu · relu") == 2
    expect(bench(".fxs-canvas").first).to_contain_text("f32[2*batch,4]")
    expect(bench(".fxs-canvas").first).not_to_contain_text(re.compile("sym_size|_empty_nn"))

    expect(bench.box("n:linear")).to_contain_text("tied to head.weight")
    expect(bench.search("head.weight")(".fxs-inspector")).to_contain_text("Tied tostem.weight")
    expect(bench.search("aten.cos")(".fxs-inspector h3")).to_have_text("false_graph_0/cos")
    expect(bench(".fxs-snippet")).to_contain_text("return torch.cond(x.sum() > 0")


def test_long_lists_go_on_and_long_paths_keep_their_ends(notebook, browser, folder):
    bench = notebook.show(SUPPORT + "s = support.deep(); s")
    links = bench.search("exp")(".fxs-inspector .fxs-link:visible")
    expect(links).to_have_count(1 + 12)
    bench.root.get_by_text("and 8 more").click()
    expect(links).to_have_count(1 + 20)

    crumb = bench(".fxs-crumb").last
    expect(crumb).to_be_in_viewport(ratio=0.99)
    assert crumb.locator(".fxs-path").evaluate("text => text.scrollWidth <= text.clientWidth")
    bench.root.get_by_role("searchbox").fill("leaf_17_end linear")
    path = bench(".fxs-hit .fxs-path").filter(has_text="leaf_17_end").first
    assert path.evaluate(END_SHOWS)

    notebook.run("s.apply(passes.merge_linears); s.verify(); s.save('deep.html');")
    page = browser.new_page(viewport={"width": 900, "height": 720})
    page.goto((folder / "deep.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    module = page.locator("#step-0 + div td").nth(1).text_content()
    page.close()
    assert module == ".".join(["a_rather_long_name_for_a_block"] * 8)


def test_it_fits_a_small_window(notebook, bench):
    try:
        notebook.page.set_viewport_size({"width": 900, "height": 720})
        bench.root.evaluate("element => element.scrollIntoView({block: 'center'})")
        expect(bench.root).to_be_in_viewport(ratio=1)
        for name in ("Kind", "Time", "Export", "Compare"):
            expect(bench.button(name)).to_be_in_viewport(ratio=0.99)
    finally:
        notebook.page.set_viewport_size({"width": 1280, "height": 900})


def test_export_writes_a_recipe_takes_capitals_and_explains_a_bad_folder(notebook, folder):
    bench = notebook.show(
        "s = fxs.Surgery(lambda x: x.sin().cos(), torch.randn(2)); s.bypass('sin'); s"
    )
    field = bench.root.get_by_label
    bench.press("Export")
    field("Format").select_option(label="Recipe (.json)")
    expect(bench.press("Save")(".fxs-call")).to_have_text("s.recipe.save('model.json')")
    assert len(json.loads((folder / "model.json").read_text())["steps"]) == 1

    bench.press("Export")
    field("File").fill("X.PT2")
    expect(bench.press("Save")(".fxs-notice")).to_have_text(f"Saved {folder / 'X.PT2'}")
    assert notebook.run("print(*fxs.Surgery('X.PT2').program.nodes)") == "x cos output"

    bench.press("Export")
    field("File").fill("model.json/m.pt2")
    said = (
        "Cannot write 'model.json/m.pt2': Not a directory. Choose a file in a folder that exists."
    )
    expect(bench.press("Save").root.get_by_role("alert")).to_have_text(said)


def test_the_keyboard_alone_finds_applies_and_undoes(notebook, bench):
    def press(*keys):
        for key in keys:
            notebook.page.keyboard.press(key)
            bench.settled()

    bench(".fxs-canvas").first.focus()
    press("1")
    rows = bench(".fxs-pass-head")
    names = rows.evaluate_all("rows => rows.map((row) => row.ariaLabel)")
    press(*["ArrowDown"] * names.index("decompose_sdpa"), "Enter")
    expect(bench(".fxs-open .fxs-count")).to_have_text("3")
    press("n")
    assert "scaled_dot_product_attention" in bench.titles(".current")
    press(*["ArrowDown"] * 4)
    expect(bench.button("Apply")).to_be_focused()
    press("Enter")
    assert "softmax" in bench.titles()
    press("z")
    assert "softmax" not in bench.titles()

    press("/", *"silu", "Enter")
    expect(bench(".fxs-inspector h3")).to_have_text("silu")
    press("Backspace")
    expect(bench(".fxs-inspector h3")).to_have_text("layers.0.mlp")
    press("Escape", "Escape")
    expect(notebook.last_cell()).to_be_focused()


def test_optimize_shows_each_decision_and_a_click_shows_its_diff(notebook):
    bench = notebook.show(
        f"{SUPPORT}import pytest\n"
        "patches = pytest.MonkeyPatch(); support.ignore_the_clock(patches)\n"
        "slow = lambda _, candidate, times: 'too slow' * candidate.must_gain\n"
        "patches.setattr('fxsurgery.optimize.judge.Judge.too_slow', slow)\n"
        "F = torch.nn.functional\n"
        "f = lambda x: F.silu(x) * F.scaled_dot_product_attention(x, x, x)\n"
        "s = fxs.Surgery(f, torch.randn(1, 2, 8, 16)); s"
    )
    bench.press("Optimize")
    for switch in ("Compile", "CUDA graph", "lossy"):
        expect(bench.root.get_by_label(switch)).to_be_visible()
    bench.press("Run")
    notebook.run("patches.undo()")
    labels = [
        "eager",
        "replace_with_triton (gated)",
        "replace_with_triton (attention)",
        "optimized",
    ]
    expect(bench(".fxs-timing .fxs-label")).to_have_text(labels)
    expect(bench(".fxs-dropped")).to_contain_text("Dropped: too slow.")

    bench(".fxs-kept").click()
    assert bench.settled().titles(".added") == ["gated"]
    bench.press("Back to the graph")(".fxs-dropped").click()
    assert bench.settled().titles(".added") == ["attention"]
    expect(bench(".fxs-step")).to_have_count(2)


def test_profile_leads_to_a_stretch_and_to_a_kernel_for_it(notebook):
    pytest.importorskip("triton")
    bench = notebook.show(
        "s = fxs.Surgery(lambda x, y: (x.sin() * y).cumsum(-1), (torch.randn(64, 64),) * 2); s"
    )
    lead = bench.press("Profile")(".fxs-lead")
    expect(lead).to_contain_text(re.compile(r"sin, mul, cumsum.*s \(100%\); memory bound"))
    lead.click()
    assert set(bench.settled().titles(".selected")) == {"sin", "mul", "cumsum"}
    notebook.run(bench.press("Make a kernel")(".fxs-skeleton").text_content())
    printed = notebook.run("print(len(s.apply(my_kernel).matches), s.verify(device='cpu').ok)")
    notebook.run("my_kernel.remove(); del my_kernel, my_reference")
    assert printed == "1 True"


def test_entries_have_a_switch_and_state_is_drawn_as_state(notebook):
    bench = notebook.show(SUPPORT + "s = support.codec(); s")
    state = bench(".fxs-panes:not([inert]) text.state")
    expect(state).to_have_text(["reads total f32[4]", "writes total"])
    bench.root.get_by_label("Entry", exact=True).select_option("decode")
    expect(state).to_have_text(["reads total f32[4]"])
    assert "sub" in bench.titles()


def test_a_prompt_gives_both_texts_with_the_first_difference_marked(notebook):
    bench = notebook.show(
        f"{SUPPORT}from tests.generation import support as g\n"
        "tokenizer, (_, s) = g.number_tokenizer(), g.captured(); g.negated_head(s); s"
    )
    bench.press("Results", "tab").root.get_by_label("Prompt").fill("5 6 7")
    bench.root.get_by_label("Prompt").press("Enter")
    expect(bench(".fxs-verdict")).to_have_text("New token 2 is the first that differs")
    expect(bench(".fxs-texts mark")).to_have_count(2)


def test_a_click_on_the_loss_overlay_leaves_a_layer_out(notebook, bench):
    bench.choose("quantize_weights").press("Rank the sites by loss")
    expect(bench(".fxs-verdict")).to_contain_text("at 22 sites of 22")
    bench.press("Fit").box("n:linear_21").click()
    expect(bench.box("n:linear_21")).to_contain_text("left out")
    bench.press("Apply to 21 sites")
    assert notebook.run("print(s.steps[0].action)") == "quantize_weights(skip=['lm_head'])"


# It closes the notebook, so it stays last.
def test_the_notebook_of_the_lab_command_opens_on_its_picture(notebook, folder, monkeypatch):
    monkeypatch.chdir(folder)
    command_for(shared().save("opened.pt2"), [])
    notebook.open_without_kernel("opened.ipynb")
    output = notebook.page.locator(".jp-OutputArea:visible")
    expect(output).to_contain_text("Press Shift-Enter for the workbench.")
    picture = output.locator("img[alt='The graph']")
    assert picture.evaluate("image => image.decode().then(() => image.naturalHeight)") > 100
    notebook.command("application:close")
