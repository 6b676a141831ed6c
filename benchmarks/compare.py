"""Does `compare` name the module of a planted difference, and keep quiet where there is none?

python -m benchmarks.compare [FAMILY ...]
"""

import copy
import sys
import time

import torch
import transformers as hf
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes

BF16 = torch.bfloat16
DECODER = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}


def build(family, attention="sdpa", dtype=BF16, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 96}
    sizes |= {
        "gpt2": {"bos_token_id": 1, "eos_token_id": 2},
        "bert": {"intermediate_size": 128},
    }.get(family, DECODER)
    config = hf.AutoConfig.for_model(family, **sizes | settings)
    model = hf.AutoModel.from_config(config, attn_implementation=attention).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(dtype)


def setting(path, name, value):
    return f"{name}={value}", path, lambda model: setattr(model.get_submodule(path), name, value)


def activation(path, module):
    return f"activation {module}", path, lambda model: model.set_submodule(path, module)


def transposed(path):
    def plant(model):
        weight = model.get_submodule(path).weight
        weight.data = weight.data.T.contiguous()

    return "transposed weight", path, plant


def rope_base(base):
    def plant(model):
        model.rotary_emb.inv_freq.copy_(base ** -(torch.arange(0, 16, 2) / 16))

    return f"RoPE base {base}", "rotary_emb", plant


def window(path, width):
    def mask(_, args, kwargs):
        band = torch.ones(12, 12, dtype=torch.bool).tril().triu(1 - width)
        additive = torch.zeros(1, 1, 12, 12, dtype=BF16).masked_fill(~band, torch.finfo(BF16).min)
        return args, kwargs | {"attention_mask": additive}

    def plant(model):
        model.get_submodule(path).register_forward_pre_hook(mask, with_kwargs=True)

    return f"mask of width {width}", path, plant


PLANTED = {
    "llama": [
        setting("layers.0.input_layernorm", "variance_epsilon", 1e-5),
        setting("layers.1.post_attention_layernorm", "variance_epsilon", 1.1e-6),
        setting("norm", "variance_epsilon", 0.0),
        activation("layers.0.mlp.act_fn", nn.GELU()),
        activation("layers.1.mlp.act_fn", nn.Identity()),
        rope_base(10_500),
        rope_base(500_000),
        transposed("layers.0.self_attn.q_proj"),
        transposed("layers.1.self_attn.o_proj"),
        window("layers.1.self_attn", 11),
        setting("layers.0.self_attn", "scaling", 0.251),
    ],
    "qwen3": [
        setting("layers.1.self_attn.k_norm", "variance_epsilon", 1e-5),
        rope_base(1_000_000),
        window("layers.0.self_attn", 4),
    ],
    "gpt2": [
        setting("h.1.ln_2", "eps", 1e-6),
        activation("h.0.mlp.act", nn.GELU()),
        transposed("h.1.attn.c_proj"),
    ],
    "bert": [
        setting("encoder.layer.0.output.LayerNorm", "eps", 1e-5),
        activation("encoder.layer.1.intermediate.intermediate_act_fn", nn.GELU("tanh")),
        transposed("encoder.layer.1.attention.self.value"),
    ],
}


def rewritten(program):
    s = fxs.Surgery(program)
    for each in (passes.merge_linears, passes.fuse_epilogue, passes.replace_with_triton):
        s.apply(each)
    return s


def main(families):
    ids, wrong, total = torch.randint(3, 96, (2, 12), generator=torch.manual_seed(0)), 0, 0

    def trial(label, expected, a, b, fused=False):
        nonlocal wrong, total
        start, result = time.process_time(), fxs.compare(a, b)
        found = [row.module for row in result.differences]
        # Fused or merged, a module may be gone. The one around it is then all that can be named.
        around = [path.rpartition(".")[0] for path in expected] if fused else expected
        is_right = found in (expected, around)
        wrong, total = wrong + (not is_right), total + 1
        verdict = "right" if is_right else f"WRONG, {found}"
        print(f"{label}: {verdict} ({time.process_time() - start:.1f} s)", flush=True)
        if result.first:
            print(f"    {result.first.module}: {result.first.reason}")

    for family in families:
        model = build(family)
        s = fxs.Surgery(model, ids)
        eager = fxs.Surgery(build(family, "eager"), ids)
        lowered = eager if family == "gpt2" else s  # ExecuTorch cannot lower its SDPA form.
        spellings = {
            "eager attention": eager.program,
            "edge form": fxs.Surgery(lowered.to_edge()).program,
            "float32": fxs.Surgery(build(family, dtype=torch.float32), ids).program,
            "our passes": rewritten(s.program),
        }
        for name, other in spellings.items():
            trial(f"{family} against {name}", [], s, other)
        for label, path, plant in PLANTED[family]:
            changed = copy.deepcopy(model)
            plant(changed)
            planted = fxs.Surgery(changed, ids)
            for name, other in {"itself": s, **spellings}.items():
                trial(
                    f"{family}, {label}, against {name}",
                    [path],
                    other,
                    planted,
                    name == "our passes",
                )
    print(f"{total - wrong} of {total} right")


if __name__ == "__main__":
    main(sys.argv[1:] or PLANTED)
