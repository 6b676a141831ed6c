"""Small models with random weights, of families that keep their past in different ways."""

import torch
import transformers as hf

VOCABULARY, WINDOW = 96, 6
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SIZES, "intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SEQ2SEQ = {"d_model": 64, "decoder_start_token_id": 1}
_BART = {f"{side}_{key}": value for side in ("encoder", "decoder")
         for key, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 96))}  # fmt: skip

DECODERS = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": WINDOW},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma2": {**_LLAMA, **_MIXED},
    "gemma3_text": {**_LLAMA, **_MIXED},
    "phi3": _LLAMA,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": {**_SIZES, "intermediate_size": 96},
    "opt": {**_SIZES, "ffn_dim": 96, "word_embed_proj_dim": 64},
    "qwen3_moe": {**_LLAMA, **_EXPERTS},
    "gpt_oss": {**_LLAMA, **_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
}  # fmt: skip
ENCODER_DECODERS = {
    "t5": {**_SEQ2SEQ, "d_kv": 16, "d_ff": 96, "num_heads": 4, "num_layers": 2},
    "bart": {**_SEQ2SEQ, **_BART},
}


def small(family, dtype=torch.float32, **options):
    torch.manual_seed(0)
    is_seq2seq = family in ENCODER_DECODERS
    given = {
        **_TOKENS,
        "tie_word_embeddings": False,
        **{**DECODERS, **ENCODER_DECODERS}.get(family, {}),
        **options,
    }
    config = hf.AutoConfig.for_model(family, **given)
    model = (hf.AutoModelForSeq2SeqLM if is_seq2seq else hf.AutoModelForCausalLM).from_config(
        config
    )
    with torch.no_grad():
        for parameter in model.parameters():
            # As they are initialised, such models repeat one token whatever came before.
            parameter.add_((0.1 if parameter.dim() == 1 else 0.2) * torch.randn_like(parameter))
    return model.to(dtype).eval()


def prompts(batch, length, padding=(), seed=0):
    """Arguments for ``generate``. ``padding`` counts the first rows' padding on the left."""
    ids = torch.randint(
        3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)
    )
    for row, count in enumerate(padding):
        ids[row, :count] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}
