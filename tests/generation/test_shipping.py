import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.timing import stopwatch
from fxsurgery.timing.stopwatch import Timing
from tests.generation.models import prompts, small
from tests.generation.support import assert_generates_alike, captured


@pytest.fixture(scope="module")
def one_layer():
    model = small("llama", num_hidden_layers=1)
    return model, fxs.Surgery.for_generation(model, 24).entries


@pytest.mark.parametrize(("family", "portable"), [("llama", False), ("t5", True)])
def test_a_pt2_generates_when_it_is_opened_again(tmp_path, family, portable):
    model, s = captured(family)
    s.apply(passes.fuse_decode)
    module = fxs.Surgery(s.save(tmp_path / "m.pt2", portable=portable)).module()
    assert_generates_alike(module, model, prompts(2, 5, padding=(1,)))
    assert_generates_alike(module, model, prompts(1, 1), num_beams=2)


def test_unfused_experts_open_in_a_fresh_process(tmp_path):
    s = fxs.Surgery(small("qwen3_moe", num_hidden_layers=1), (prompts(1, 4)["input_ids"],))
    assert s.select("transformers.grouped_mm_fallback")
    path = s.save(tmp_path / "m.pt2", check=True)
    opening = "import sys, fxsurgery; fxsurgery.Surgery(sys.argv[1])"
    subprocess.run([sys.executable, "-c", opening, path], check=True)


def test_the_stored_file_gives_the_text_that_it_gave_when_it_was_written():
    module = fxs.Surgery(Path(__file__).parents[1] / "fixtures/generation.format2.pt2").module()
    text = module.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=10, eos_token_id=None)
    assert text.tolist() == [[5, 6, 7, 77, 65, 2, 49, 66, 56, 42, 2, 31, 29]]


@pytest.mark.edge
def test_a_pte_generates_in_executorchs_runtime(tmp_path, one_layer):
    from executorch.runtime import Runtime

    model, s = one_layer[0], fxs.Surgery(one_layer[1])
    s.apply(passes.fuse_decode)
    program = Runtime.get().load_program(s.save(tmp_path / "m.pte"))
    prefill, decode = map(program.load_method, ("prefill", "decode"))
    for given in (prompts(1, 9), prompts(1, 4, seed=1)):
        text = [prefill.execute(list(given.values()))[0].argmax(-1)]
        for _ in range(7):
            text.append(decode.execute([text[-1]])[0].argmax(-1))
        expected = model.generate(**given, max_new_tokens=8, eos_token_id=None)
        assert torch.cat(text, 1).tolist() == expected[:, -8:].tolist()


def test_optimize_judges_each_entry_on_its_own_work(monkeypatch, one_layer):
    def times(variants, *_):
        def cost(s):
            ropes = len(s.select("fxsurgery.rope"))
            return 1000 + 100 * ropes if s.program.entry == "prefill" else 10 - ropes

        return [Timing((cost(fxs.Surgery(bundle)),) * 7) for bundle, _ in variants]

    monkeypatch.setattr(stopwatch, "time_programs", times)
    result = fxs.Surgery(one_layer[1]).optimize(device="cpu")
    kept = {each.name: each.kept for each in result.decisions}
    assert (kept["prefill: fuse_rope"], kept["decode: fuse_rope"]) == (False, True)
    assert kept["merge_linears"] and "(prefill 1.00x, decode 1.25x)" in result.summary
    assert_generates_alike(result.module(), one_layer[0], prompts(1, 5))


def test_profile_gives_the_rate_of_tokens(one_layer):
    found = fxs.Surgery(one_layer[1]).profile(device="cpu")
    prefill, decode = (each.programs[-1].time.median for each in found.entries.values())
    assert found.generation[:2] == pytest.approx((prefill, 1000 / decode))
    assert "tokens/s" in found.summary and found.generation.memory_share > 0
