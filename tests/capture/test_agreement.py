"""Capture says when the program is not the model, and leaves no trace of having checked."""

import random
import warnings
from unittest.mock import Mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery.capture import agreement
from tests.support import hugging_face

X = torch.randn(4, 8)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def complaints(*given):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fxs.Surgery(*given)
    found = [each for each in said if "as you call it" in str(each.message)]
    assert all(each.category is fxs.SurgeryWarning and each.filename == __file__ for each in found)
    return " ".join(str(each.message) for each in found)


@pytest.mark.parametrize(("dtype", "as_tuple"), [(torch.float32, False), (torch.bfloat16, True)])
def test_positions_that_jump_in_a_decoder_without_its_cache(dtype, as_tuple, monkeypatch):
    monkeypatch.setattr(agreement, "_MOST_WORK_ON_THE_CPU", 0)
    model, args, _ = hugging_face("Llama", dtype, layers=1)
    positions = torch.cat([torch.arange(6), torch.arange(40, 46)]).expand(2, -1)
    kwargs = {"position_ids": positions, "return_dict": not as_tuple}
    assert "use_cache=False" in complaints(model, args, kwargs)
    assert not complaints(model, args, kwargs | {"attention_mask": torch.ones_like(positions)})


@pytest.mark.parametrize("device", DEVICES)
def test_no_complaint_of_a_padded_decoder_in_bfloat16(device):
    model, (ids,), _ = hugging_face("Llama", torch.bfloat16)
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).long().to(device)
    options = {"attention_mask": mask, "output_hidden_states": True, "return_dict": False}
    assert not complaints(model.to(device), (ids.to(device),), options)


def when_traced(traced, called):
    return lambda x: traced(x) if torch.compiler.is_compiling() else called(x)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (when_traced(torch.sin, torch.cos), "output differs by"),
        (when_traced(torch.sin, lambda x: x.sin().half()), "the model's is f16"),
        (when_traced(torch.log, torch.abs), "NaN or infinity in other places"),
        (when_traced(lambda x: x.argmax(1), lambda x: x.argmin(1)), "100% of its elements"),
        (when_traced(torch.sin, lambda x: x[9]), "only the model raises IndexError"),
        (when_traced(lambda x: (x * 2).tril() - 1e9 * torch.ones(4, 8).triu(1),
                     lambda x: x.tril() - 1e9 * torch.ones(4, 8).triu(1)), "differs by 100%"),
        (lambda x: {"y": x * 1000 ** random.random()}, "output['y'] differs"),
    ],
)  # fmt: skip
def test_a_program_that_is_not_the_model(model, words):
    random.seed(0)
    assert words in complaints(model, (X,))


def half_written(x):
    out = torch.empty(64, 8)
    out[:4] = x
    return out


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (nn.Sequential(nn.Linear(8, 8), nn.Dropout()).train(), (X,)),
        (half_written, (X,)),
        (lambda x: x.mul_(2).log(), (X,)),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (X,)),
        (nn.Embedding(4, 4).eval(), (torch.tensor([7]),)),
        (nn.Linear(8, 8, device="meta").eval(), (X.to("meta"),)),
        (
            nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval(),
            (X[None], None, torch.tensor([[False, False, True, True]])),
        ),
    ],
)
def test_no_false_complaint(model, inputs):
    before = [each.clone() for each in inputs if each is not None and not each.is_meta]
    assert not complaints(model, inputs)
    assert all(map(torch.equal, before, (each for each in inputs if each is not None)))


def test_no_complaint_under_autocast():
    with torch.autocast("cpu"):
        assert not complaints(nn.Linear(8, 8).eval(), (X,))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        for name in ("total", "last", "unseen"):
            self.register_buffer(name, torch.zeros(8))
        self.real_calls, self.log = 0, {"sizes": []}

    def forward(self, x):
        self.total[:4].add_(1)
        self.last = self.last + x[0]
        if not torch.compiler.is_compiling():
            self.real_calls += 1
            self.log["sizes"].append(len(x))
            self.unseen.data = (
                torch.rand(3, device=x.device) + random.random() + numpy.random.rand()
            )
        return self.norm(x) + self.last, self.total


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward], ids=["module", "method"])
def test_the_check_advances_no_state_and_no_generator(wrap, device):
    def draws():
        return torch.rand(1, device=device).item(), random.random(), numpy.random.rand()

    def seed():
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)

    model, x = Stateful().to(device), X.to(device)
    before = {name: (held, held.clone()) for name, held in model.named_buffers()}
    seed()
    expected = draws()
    seed()
    assert not complaints(wrap(model), (x,))
    assert draws() == expected and (model.real_calls, model.log) == (0, {"sizes": []})
    for name, held in model.named_buffers():
        assert held is before[name][0] and torch.equal(held, before[name][1]), name


@pytest.mark.parametrize("traced_too", [True, False])
def test_the_check_ties_no_buffer_into_autograd(traced_too):
    class Remembers(nn.Linear):
        def forward(self, x):
            if traced_too or not torch.compiler.is_compiling():
                self.last[0] = super().forward(x)[0]
            return super().forward(x)

    model = Remembers(8, 8).eval()
    model.register_buffer("last", torch.zeros(2, 8))
    assert not complaints(model, (X,))
    assert not model.last.requires_grad and not model.last.any()


def test_a_costly_model_is_not_run(monkeypatch):
    monkeypatch.setattr(agreement, "_as_called", ran := Mock(wraps=agreement._as_called))
    fxs.Surgery(F.linear, (X, X))
    assert ran.call_count == 1
    wide = torch.zeros(1, 1).expand(4096, 4096)
    fxs.Surgery(F.linear, (wide, wide))
    assert ran.call_count == 1


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.seen, self.inner = None, [], nn.Identity()
        self.eval()

    def step(self, x):
        self.last = self.new = x.sin()
        self.seen.append(x.cos())
        self.inner.kept = {"x": x}
        return self.last + 1

    def failing(self, x):
        return self.step(x)[99]

    def is_untouched(self):
        added = {"new", "kept"} & {*vars(self), *vars(self.inner)}
        return self.last is None and self.seen == [] and not added


def test_a_method_leaves_no_traced_tensor_in_its_model():
    model = Remembering()
    with pytest.warns(fxs.SurgeryWarning, match=r"self\.(last|new) was assigned") as said:
        s = fxs.Surgery(model.step, (X,))
    assert model.is_untouched() and said.pop(fxs.SurgeryWarning).filename == __file__
    assert torch.equal(s.module()(X), X.sin() + 1)


def test_nor_does_a_closure_or_a_capture_that_fails():
    model = Remembering()
    fxs.Surgery(lambda x: model.step(x) * 2, (X,))
    with pytest.raises(fxs.CaptureError):
        fxs.Surgery(model.failing, (X,))
    assert model.is_untouched()


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda m, x: (m.a[:1], setattr(m, "a", x * 1))[0], [0, 1, 3]),
        (
            lambda m, x: (old := m.a, setattr(m, "a", x * 1), setattr(m, "b", old[:]), m.b)[3],
            [0, 1, 3],
        ),
        (
            lambda m, x: (m.b * 1, a := m.a[:], setattr(m, "a", x * 1), setattr(m, "b", a))[0],
            [0, 0, 1],
        ),
        (lambda m, x: (m.a[:1], setattr(m, "a", m.a.add_(x)))[0], [1, 4, 11]),
    ],
)
def test_assigning_to_a_buffer_leaves_its_old_tensor_alone(step, expected):
    class Delay(nn.Module):
        def forward(self, x):
            return step(self, x)

    model = Delay().eval()
    for name in "ab":
        model.register_buffer(name, torch.zeros(2))
    module = fxs.Surgery(model, torch.zeros(2)).module()
    for call in (module, model):
        assert [call(torch.full((2,), n))[0].item() for n in (1.0, 3.0, 7.0)] == expected


def test_a_draw_that_nothing_uses_does_not_turn_the_check_off():
    def model(x):
        torch.rand(())
        return x + torch.compiler.is_exporting()

    with pytest.warns(fxs.SurgeryWarning, match="differs"):
        fxs.Surgery(model, X)
