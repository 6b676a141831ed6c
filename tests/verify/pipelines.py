"""Every built-in pass, in an order in which each finds work."""

import torch

from fxsurgery import passes

_ORDER = (
    *("cleanup", "decompose_sdpa", "fuse_sdpa", "simplify_attention", "fuse_rope"),
    *("fuse_rms_norm", "merge_linears", "replace_with_triton", "quantize_fp8", "fuse_quant"),
    "fuse_epilogue",
)


def apply_every_pass(s, *, without=()):
    known = [name for name in _ORDER if name in passes.BUILTIN]
    for name in dict.fromkeys([*known, *passes.BUILTIN]):
        if name not in without:
            s.apply(passes.BUILTIN[name])
    return s


def apply_each_pass_alone(s):
    """Yield with each pass applied in turn, if it rewrote anything."""
    for each in passes.BUILTIN.values():
        if s.apply(each).sites:
            yield each
        s.undo()


def llama(layers, *, small=False, tokens=(4, 2048)):
    """Llama-1B's shape on the GPU, with random weights and no head; or a tiny one on the CPU."""
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=128 if small else 2048,
        intermediate_size=256 if small else 8192,
        num_attention_heads=4 if small else 32,
        num_key_value_heads=2 if small else 8,
        vocab_size=256 if small else 128256,
    )
    torch.manual_seed(0)
    with torch.device("cpu" if small else "cuda"):
        model = transformers.LlamaModel(config).bfloat16().eval()
        return model, (torch.randint(config.vocab_size, (2, 16) if small else tokens),)
