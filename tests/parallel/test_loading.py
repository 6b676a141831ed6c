"""A model on the meta device is split first, and then reads its parts."""

import pytest
import torch
from safetensors.torch import save_file
from torch import distributed as dist
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.parallel.weights import by_key
from tests.generation.models import prompts, small
from tests.parallel.models import Attention, example, share


@pytest.fixture
def saved(tmp_path):
    model = Attention(4, 2).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = Attention(4, 2).eval()
    return model, fxs.Surgery(empty, (example().to("meta"),)), tmp_path


def test_a_rank_reads_what_it_would_have_cut_and_takes_later_steps_on_that(saved):
    model, empty, folder = saved
    cut, s = (share(each.entries, 1, 2) for each in (fxs.Surgery(model, (example(),)), empty))
    for each in (cut, s):
        assert each.apply(passes.cleanup).matches
    loaded = s.with_weights(folder)
    assert [step.name for step in loaded.steps] == ["cleanup"]
    found, expected = by_key(loaded.entries), by_key(cut.entries)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in found.values())


def test_a_whole_model_is_read_too(saved):
    model, empty, folder = saved
    torch.testing.assert_close(empty.with_weights(folder).module()(example()), model(example()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("out.bias"), "has no out.bias"),
        (lambda state: state.update({"out.weight": torch.ones(24, 32)}), r"shape \[24, 32\]"),
        (lambda state: state.update({"out.bias": torch.ones(24).char()}), "not quantised"),
    ],
)
def test_files_that_do_not_fit_are_refused(saved, change, message):
    model, s, folder = saved
    change(state := model.state_dict())
    save_file(state, folder / "model.safetensors")
    s.apply(passes.tensor_parallel(ranks=2))
    with pytest.raises(fxs.SurgeryError, match=message):
        s.with_weights(folder)


def test_bad_arguments_are_refused(saved):
    model, s, folder = saved
    (folder / "cut.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    for path, message in (("cut.safetensors", "Cannot read"), ("none", "no safetensors file")):
        with pytest.raises(fxs.SurgeryError, match=message):
            s.with_weights(folder / path)
    with pytest.raises(fxs.SurgeryError, match="no device"):
        s.with_weights(folder, device="gpu")
    with pytest.raises(fxs.SurgeryError, match="has its weights"):
        fxs.Surgery(model, (example(),)).with_weights(folder)


class WithLiterals(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x) * torch.tensor(2.5, device=x.device) + x.new_tensor([1, 2, 3, 4])
        y = y[:, [1, 0, 3, 2]] - torch.as_tensor(data=(0.5, 1, 2, 4), device=x.device)
        y[[2, 0]] = torch.asarray([7.0], dtype=x.dtype, device=x.device)
        return y * torch.tensor(3), x.new_tensor(1 / 3), torch.as_tensor(y, device=x.device)


@pytest.mark.parametrize("default_device", ["cpu", "meta"])
def test_numbers_in_the_forward_keep_their_values(default_device, tmp_path):
    model, x = WithLiterals(4, 4).double().eval(), torch.randn(3, 4).double()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with torch.device(default_device):
        s = fxs.Surgery(WithLiterals(4, 4, device="meta").double().eval(), x.to("meta"))
    torch.testing.assert_close(s.with_weights(tmp_path).module()(x), model(x), rtol=0, atol=0)


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_numbers_keep_their_values_beside_dtensors(mesh, tmp_path):
    def built(device):
        layers = torch.nn.Linear(4, 4, device=device), WithLiterals(4, 4, device=device)
        return torch.nn.Sequential(*layers).double().eval()

    model, x = built("cpu"), torch.randn(3, 4).double()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    s = fxs.Surgery(parallelize_module(built("meta"), mesh, {"0": ColwiseParallel()}), x.to("meta"))
    torch.testing.assert_close(s.with_weights(tmp_path).module()(x), model(x), rtol=0, atol=0)


def test_numbers_in_a_branch_are_refused_with_a_way_out(tmp_path):
    class Inside(torch.nn.Linear):
        def forward(self, x):
            branches = lambda y: y * y.new_tensor([1, 2, 3, 4]), lambda y: y + 1
            return torch.cond(x.sum() > 0, *branches, (super().forward(x),))

    class Before(torch.nn.Linear):
        def forward(self, x):
            operands = super().forward(x), x.new_tensor([1, 2, 3, 4])
            return torch.cond(x.sum() > 0, lambda y, n: y * n, lambda y, n: y + 1, operands)

    model, x = Before(4, 4).eval().requires_grad_(False), torch.rand(3, 4)
    with pytest.raises(fxs.CaptureError, match="pass it as an operand"):
        fxs.Surgery(Inside(4, 4, device="meta").eval(), x.to("meta"))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    s = fxs.Surgery(Before(4, 4, device="meta").eval(), x.to("meta")).with_weights(tmp_path)
    expected = torch.nn.functional.linear(x, model.weight, model.bias) * torch.arange(1, 5)
    torch.testing.assert_close(s.module()(x), expected)


def with_and_without_values(folder, family, **options):
    model = small(family, **options)
    model.save_pretrained(folder, save_original_format=False)
    with torch.device("meta"):
        return model, small(family, **options)


def test_experts_that_were_captured_without_values_count_tokens_on_the_cpu(tmp_path):
    options = {"dtype": torch.bfloat16, "num_hidden_layers": 1}
    model, empty = with_and_without_values(tmp_path, "qwen3_moe", **options)
    ids = prompts(1, 5)["input_ids"]
    s = fxs.Surgery(empty, ids.to("meta")).with_weights(tmp_path)
    torch.testing.assert_close(s.module()(ids).logits, model(ids).logits)
    assert s.find(passes.fuse_experts)


def test_generation_is_captured_without_values_and_then_read(tmp_path):
    model, empty = with_and_without_values(tmp_path, "bart", encoder_layers=1, decoder_layers=1)
    for each in (model, empty):  # A write in place, as routers make.
        each.lm_head.register_forward_hook(lambda _, args, result: result.mul_(2))
    s = fxs.Surgery.for_generation(empty, 16).with_weights(tmp_path)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    found, expected = (m.generate(**prompts(1, 5), **options).logits for m in (s.module(), model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
