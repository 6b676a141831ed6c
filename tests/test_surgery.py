import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import demo, passes
from fxsurgery.rewrite.splice import Splice
from tests.support import count, spell_swiglu, use_rms_norm

SDPA = "scaled_dot_product_attention"


@pytest.fixture(scope="module")
def captured():
    return fxs.Surgery(*demo.tiny_llama(11)).program


@pytest.fixture
def s(captured):
    return fxs.Surgery(captured)


def test_undo_and_redo_return_to_the_very_same_programs(s):
    first, second = s.apply(passes.decompose_sdpa), s.apply(use_rms_norm)
    assert s.undo() is second
    assert s.program is first.after
    assert s.redo() is second
    s.jump(0)
    assert (s.program, s.steps, s.undone) == (s.original, (), (first, second))
    s.apply(spell_swiglu)
    assert s.undone == ()
    with pytest.raises(fxs.SurgeryError, match="no step to redo"):
        s.redo()
    s.undo()
    with pytest.raises(fxs.SurgeryError, match="no step to undo"):
        s.undo()


def test_a_step_shares_the_weights_and_leaves_the_old_graph_alone(s):
    text = str(s.program.graph)
    s.apply(use_rms_norm)
    assert str(s.original.graph) == text
    assert all(s.program.weights[name] is held for name, held in s.original.weights.items())


def test_within_takes_a_path_or_a_glob(s):
    step = s.apply(passes.decompose_sdpa, within="layers.1")
    assert [match.module for match in step.matches] == ["layers.1.self_attn"]
    assert step.code == "s.apply(passes.decompose_sdpa, within='layers.1')"
    assert len(s.find(use_rms_norm, within="layers.*.input_layernorm")) == 11
    with pytest.raises(fxs.SurgeryError, match=r"Did you mean 'layers\.1'"):
        s.apply(use_rms_norm, within="layer.1")


def test_at_takes_matches_or_node_names(s):
    found = s.find(passes.decompose_sdpa)
    assert [m.module for m in s.apply(passes.decompose_sdpa, at=found[3]).matches] == [
        found[3].module
    ]
    with pytest.raises(fxs.RewriteError, match="stale"):
        s.apply(passes.decompose_sdpa, at=found[4])
    s.apply(passes.decompose_sdpa, at=[found[4].root.name, found[5].root.name])
    assert count(s, SDPA) == 8
    with pytest.raises(fxs.RewriteError, match="cannot be applied at silu"):
        s.apply(passes.decompose_sdpa, at="silu")
    with pytest.raises(fxs.RewriteError, match="not a match of"):
        s.apply(use_rms_norm, at=s.find(spell_swiglu)[0])
    assert len(s.steps) == 2


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, fxs.RewriteError)]
)
def test_a_step_that_is_cut_short_changes_nothing(s, monkeypatch, raised, seen):
    def interrupted(*args, **kwargs):
        raise raised

    text = str(s.program.graph)
    with monkeypatch.context() as patch, pytest.raises(seen):
        patch.setattr(Splice, "_erase", interrupted)
        s.apply(passes.decompose_sdpa)
    assert (s.steps, str(s.program.graph)) == ((), text)
    assert len(s.apply(passes.decompose_sdpa).matches) == 11


def test_a_step_with_no_match_says_why(s):
    s.apply(passes.decompose_sdpa)
    assert f"has no {SDPA}" in repr(s.apply(passes.decompose_sdpa))


def test_a_pass_is_a_value_with_options(s):
    @fxs.make_pass
    def tidy(norms: bool = False):
        """Spell things differently."""
        return [spell_swiglu, *[use_rms_norm] * norms]

    assert (len(s.find(tidy(norms=True))), len(s.find(tidy))) == (34, 11)
    assert (repr(tidy(norms=True)), tidy.description) == (
        "tidy(norms=True)",
        "Spell things differently.",
    )
    with pytest.raises(fxs.RuleError, match="Did you mean 'norms'"):
        tidy(norm=True)
    with pytest.raises(fxs.RuleError, match=r"\*other\.rules"):
        s.find(fxs.make_pass(lambda: [tidy]))
    with pytest.raises(fxs.RuleError, match="not a pass"):
        s.apply("decompose_sdpa")


def test_values_offer_what_the_manual_promises_and_nothing_else(s):
    docs = Path(__file__).parent.parent / "docs"
    api, rules = ((docs / page).read_text(encoding="utf-8") for page in ("api.md", "rules.md"))
    cursors = []
    refusal = s.why_not(fxs.rule(root="silu")(cursors.append))
    step = s.apply(use_rms_norm)
    values = [s.program, step, step.matches[0], refusal, step.sites[0], passes.cleanup]
    for kind, value in [*((type(v).__name__, v) for v in values), ("Rule", use_rms_norm)]:
        row = re.search(rf"^\| `{kind}` \|(.*)", api, re.MULTILINE)[1]
        assert sorted(re.findall(r"`(\w+)", row)) == dir(value), kind
        assert all(hasattr(value, name) for name in dir(value))
    at = cursors[0]
    for value in (at, at.graph, at.match(lambda x: torch.nn.functional.silu(x))):
        for name in dir(value):
            assert hasattr(value, name) and re.search(rf"`(\w*\.)?{name}[`(]", rules), name


def test_a_saved_file_runs_in_a_process_that_imports_only_fxsurgery(tmp_path):
    from tests.support import family_surgery

    s = family_surgery("Llama", torch.bfloat16)
    s.apply(passes.replace_with_triton)
    (ids,), _ = s.program.example_inputs
    torch.save((ids, s.module()(ids).logits.detach()), tmp_path / "io.pt")
    s.save(tmp_path / "m.pt2")
    script = f"""
import sys, torch, fxsurgery
heavy = {{"triton", "executorch", "ipywidgets", "anywidget", "transformers"}} & set(sys.modules)
assert not heavy, heavy
ids, logits = torch.load({str(tmp_path / "io.pt")!r})
outputs = torch.export.load({str(tmp_path / "m.pt2")!r}).module()(ids)
assert torch.equal(outputs.logits, logits) and outputs[0] is outputs["logits"]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_a_failed_save_leaves_the_old_file_whole(s, tmp_path, monkeypatch):
    def fails(program, file):
        file.write(b"half")
        raise RuntimeError("no serialiser")

    (tmp_path / "m.pt2").write_bytes(b"old")
    monkeypatch.setattr(torch.export, "save", fails)
    with pytest.raises(fxs.ExportError, match="no serialiser"):
        s.save(tmp_path / "m.pt2")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
    with pytest.raises(fxs.ExportError, match="folder that exists"):
        s.save(tmp_path / "missing" / "m.pt2")


def test_every_pass_does_the_same_on_a_dynamic_model_and_on_its_file(tmp_path):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    s = fxs.Surgery(model, torch.randn(2, 5, 16), dynamic_shapes=({0: torch.export.Dim("b")},))
    loaded = fxs.Surgery(s.save(tmp_path / "m.pt2"))
    counts = [{n: len(each.find(p)) for n, p in passes.BUILTIN.items()} for each in (s, loaded)]
    assert counts[0] == counts[1]
    assert (counts[0]["decompose_sdpa"], counts[0]["quantize_fp8"]) == (1, 4)
