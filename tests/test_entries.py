"""Several entry points over one set of weights and state. Eager PyTorch is the judge."""

import copy
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from tests.support import assert_same, spell_swiglu

FIXTURES = Path(__file__).parent / "fixtures"


class Codec(nn.Module):
    """Both entries run ``gate`` and ``up``. Only ``encode`` writes ``memory``."""

    def __init__(self, width=32):
        super().__init__()
        self.gate, self.up, self.head, self.spare = (nn.Linear(width, width) for _ in range(4))
        self.register_buffer("memory", torch.ones(2, width))
        self.register_buffer("calls", torch.zeros(()))

    def mix(self, x):
        return F.silu(self.gate(x)) * self.up(x)

    def encode(self, x):
        self.memory[0] = self.mix(x).mean(0)
        self.calls += 1
        return x * torch.tensor([2.0] * x.shape[-1], device=x.device)

    def decode(self, z, *, bias):
        self.calls += 10
        recalled = (self.memory * 2).sum(0) * torch.tensor([3.0] * z.shape[-1], device=z.device)
        return self.head(self.mix(z)) + recalled + bias + self.calls


def examples():
    generator = torch.Generator().manual_seed(1)
    x, z, bias = (torch.randn(rows, 32, generator=generator) for rows in (4, 3, 1))
    return {"encode": (x,), "decode": ((z,), {"bias": bias})}


def conversation(model):
    (x,), ((z,), keywords) = examples().values()
    with torch.no_grad():
        calls = [lambda: model.decode(z, **keywords), lambda: model.encode(x)]
        return [call() for call in (*calls, *calls, calls[0])]


@pytest.fixture
def model():
    return Codec().eval()


@pytest.fixture
def s(model):
    return fxs.Surgery(model, entries=examples())


def merged(program):
    return [weight for weight in program.weights.values() if weight.shape == (64, 32)]


def test_entries_share_weights_and_state(model, s):
    assert list(s.entries) == ["encode", "decode"] and s.program is s.entries["encode"]
    module = s.module()
    assert_same(conversation(module), conversation(copy.deepcopy(model)))
    assert module.calls.item() == 32 and model.calls.item() == 0
    assert module.state_dict().keys() == model.state_dict().keys()
    assert module.gate.weight.data_ptr() == model.gate.weight.data_ptr()
    with pytest.raises(fxs.SurgeryError, match=r"module\.encode"):
        module(torch.ones(4, 32))


def test_state_that_another_entry_writes_is_no_constant(model, s):
    s.apply(passes.cleanup)
    assert_same(conversation(s.module()), conversation(model))


def test_one_step_covers_all_entries_and_undoes_as_one(model, s):
    found = s.find(spell_swiglu)
    assert [match.entry for match in found] == ["encode", "decode"]
    step = s.apply(spell_swiglu)
    assert len(s.steps) == 1 and len(step.diff.changes) == len(s.diff().changes) == 2
    assert len(s.diff(entry="decode").changes) == 1 and "decode" in repr(s.diff())
    assert_same(conversation(s.module()), conversation(model))
    s.undo()
    assert not s.diff()


@pytest.mark.parametrize("how", ["entry", "match", "name", "within"])
def test_a_step_for_one_entry_leaves_the_other(s, how):
    (match,) = s.find(spell_swiglu, entry="decode")
    before = s.program
    if how == "within":
        assert s.apply(passes.quantize_fp8, within="head").matches[0].entry == "decode"
    else:
        options = {"match": {"at": match}, "name": {"at": match.root.name, "entry": "decode"}}
        s.apply(spell_swiglu, **options.get(how, {"entry": "decode"}))
    assert s.program is before and s.diff(entry="decode")


@pytest.mark.parametrize("apart", [False, True])
def test_a_merged_weight_is_made_once(model, s, apart):
    for entry in s.entries if apart else [None]:
        s.apply(passes.merge_linears, entry=entry)
    (first,), (second,) = map(merged, s.entries.values())
    assert first is second
    stored = s.module().state_dict()
    assert "gate.weight" not in stored and sum(w.shape == (64, 32) for w in stored.values()) == 1
    assert_same(conversation(s.module()), conversation(model))


def test_different_weights_never_share_a_key(model, s):
    for entry, factor in zip(s.entries, (1.0, 2.0), strict=True):
        s.replace(
            s.select(module="up", op="linear", entry=entry)[0],
            lambda x, w, b, k=factor: F.linear(x, fxs.precomputed(w * k), b * k) / k,
        )
    assert_same(conversation(s.module()), conversation(model))


def test_verify_finds_the_entry_that_is_wrong(s):
    s.apply(spell_swiglu)
    wrong = fxs.rule(pattern=lambda x: x.sigmoid())(lambda x: x.tanh())
    s.apply(wrong, entry="decode")
    report = s.verify()
    outcomes = [(verdict.step, verdict.entry, verdict.status) for verdict in report.verdicts]
    assert outcomes == [(0, "encode", "passed"), (0, "decode", "passed"), (1, "decode", "failed")]
    assert s.verify(entry="encode").ok
    assert s.verify(inputs={"encode": (torch.ones(4, 32),)}).failures


def test_profile_and_optimize_cover_all_entries(model, s):
    result = s.optimize(device="cpu")
    tried = {
        match.entry for each in result.decisions for step in each.steps for match in step.matches
    }
    assert tried == set(s.entries)
    assert_same(conversation(result.module()), conversation(model))
    found = s.profile(device="cpu")
    assert list(found.entries) == list(s.entries) and "decode" in repr(found)
    assert all(found.of(program).time.median > 0 for program in s.entries.values())


def make_history(s):
    s.apply(spell_swiglu, at=s.find(spell_swiglu))
    s.apply(passes.merge_linears, entry="decode")
    s.apply(passes.cleanup)
    s.insert_after("z", torch.abs)


@pytest.mark.parametrize("stored", [False, True])
def test_a_recipe_replays_on_all_entries(model, s, stored):
    make_history(s)
    again = fxs.Surgery(model, entries=examples())
    recipe = (
        FIXTURES / "recipe-v1-entries.json" if stored else fxs.Recipe.from_json(s.recipe.to_json())
    )
    again.replay(recipe, rules=[spell_swiglu, torch.abs])
    assert not fxs.diff(s.entries, again.entries)


def test_the_code_of_the_steps_makes_them_again(model, s):
    make_history(s)
    again = fxs.Surgery(model, entries=examples())
    names = {"s": again, "passes": passes, "spell_swiglu": spell_swiglu, "abs": torch.abs}
    exec("\n".join(step.code for step in s.steps), names)
    assert not fxs.diff(s.entries, again.entries)


@pytest.mark.parametrize("portable", [False, True])
def test_a_pt2_holds_all_entries(model, s, tmp_path, portable):
    s.apply([passes.merge_linears, passes.replace_with_triton])
    path = s.save(tmp_path / "m.pt2", check=True, portable=portable)
    opened = fxs.Surgery(path)
    assert list(opened.entries) == list(s.entries)
    (first,), (second,) = map(merged, opened.entries.values())
    assert first is second
    assert_same(conversation(opened.module()), conversation(model))
    sizes = [member.file_size for member in zipfile.ZipFile(path).infolist()]
    assert sizes.count(64 * 32 * 4) == 1 + portable


def test_the_file_of_format_2_opens():
    module = fxs.Surgery(FIXTURES / "entries.format2.pt2").module()
    model = Codec().eval()
    model.load_state_dict(module.state_dict())
    assert_same(conversation(module), conversation(model))


def test_a_file_of_one_entry_is_what_pytorch_reads(model, s, tmp_path):
    path, (x,) = s.save(tmp_path / "m.pt2", entry="encode"), examples()["encode"]
    assert_same(torch.export.load(path).module()(x), model.encode(x))
    assert_same(fxs.Surgery(path).module().encode(x), model.encode(x))


@pytest.mark.parametrize(("name", "backend"), [("m.py", None), ("m.pt2", "aotinductor")])
def test_a_target_for_one_entry_says_so(s, tmp_path, name, backend):
    with pytest.raises(fxs.ExportError, match=r"holds one entry.*entry='encode'"):
        s.save(tmp_path / name, backend=backend)
    with pytest.raises(fxs.ExportError, match="holds one entry"):
        s.exported()
    assert not list(tmp_path.iterdir())
    assert s.save(tmp_path / "m.py", entry="decode", check=True).exists()


@pytest.mark.edge
@pytest.mark.parametrize("backend", [None, "xnnpack"])
def test_a_pte_has_a_method_for_each_and_shares_state(model, s, tmp_path, backend):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(s.save(tmp_path / "m.pte", backend=backend, check=True))
    encode, decode = map(program.load_method, s.entries)

    class Loaded:
        def encode(x):
            return encode.execute([x])[0].clone()

        def decode(z, bias):
            return decode.execute([z, bias])[0].clone()

    assert_same(conversation(Loaded), conversation(model))


def test_dynamic_sizes_go_by_entry(model):
    sizes = {"encode": ({0: torch.export.Dim("rows")},)}
    module, x = (
        fxs.Surgery(model, entries=examples(), dynamic_shapes=sizes).module(),
        torch.ones(9, 32),
    )
    assert_same(module.encode(x), model.encode(x))


def test_forward_may_be_one_of_the_entries():
    class Twice(nn.Linear):
        def twice(self, x):
            return self(self(x))

    model, x = Twice(4, 4).eval(), torch.randn(2, 4)
    module = fxs.Surgery(model, entries={"twice": x, "forward": x}).module()
    assert_same([module(x), module.twice(x)], [model(x), model.twice(x)])
    assert_same(torch.compile(module.twice, backend="eager", fullgraph=True)(x), model.twice(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entries": {"encod": ()}}, "Did you mean 'encode'"),
        ({"entries": {"gate": ()}}, "is a submodule"),
        ({"entries": {"train": ()}}, "no method 'train' of its own"),
        ({"entries": ["encode"]}, "example inputs for each method"),
        ({"entries": {"encode": ()}, "args": ()}, "not both"),
        ({"entries": {"encode": ()}, "dynamic_shapes": {"x": None}}, "goes by entry"),
    ],
)
def test_bad_entries_are_refused(model, options, message):
    with pytest.raises(fxs.CaptureError, match=message):
        fxs.Surgery(model, **options)


def test_ambiguous_places_and_inputs_are_refused(s):
    with pytest.raises(fxs.SurgeryError, match="Say which with entry="):
        s.bypass("silu")
    with pytest.raises(fxs.SurgeryError, match="Did you mean 'decode'"):
        s.apply(passes.cleanup, entry="decod")
    with pytest.raises(fxs.SurgeryError, match="give inputs= by name"):
        s.verify(inputs=(torch.ones(4, 32),))
    assert s.steps == ()


def test_state_in_a_plain_attribute_is_refused():
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = torch.zeros(4)

        def put(self, x):
            self.seen = x * 2
            return x + 1

        def get(self, x):
            return self.seen + x

    model = Remembers().eval()
    with pytest.raises(fxs.CaptureError, match="Register it as a buffer"):
        fxs.Surgery(model, entries=dict.fromkeys(("put", "get"), torch.ones(4)))
    assert torch.equal(model.seen, torch.zeros(4))
