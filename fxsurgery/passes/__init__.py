"""The built-in passes. Each is a value: call it with options for a configured copy."""

from collections.abc import Mapping
from types import MappingProxyType

from fxsurgery.passes.cleanup import cleanup
from fxsurgery.passes.decompose_sdpa import decompose_sdpa
from fxsurgery.passes.fold_batch_norm import fold_batch_norm
from fxsurgery.passes.fuse_decode import fuse_decode
from fxsurgery.passes.fuse_epilogue import fuse_epilogue
from fxsurgery.passes.fuse_experts import fuse_experts
from fxsurgery.passes.fuse_layer_norm import fuse_layer_norm
from fxsurgery.passes.fuse_quant import fuse_quant
from fxsurgery.passes.fuse_rms_norm import fuse_rms_norm
from fxsurgery.passes.fuse_rope import fuse_rope
from fxsurgery.passes.fuse_sdpa import fuse_sdpa
from fxsurgery.passes.merge_linears import merge_linears
from fxsurgery.passes.merge_lora import merge_lora
from fxsurgery.passes.quantize_fp8 import calibrate, quantize_fp8
from fxsurgery.passes.quantize_weights import quantize_weights
from fxsurgery.passes.replace_with_triton import replace_with_triton
from fxsurgery.passes.simplify_attention import simplify_attention
from fxsurgery.passes.tensor_parallel import tensor_parallel
from fxsurgery.rewrite import Pass

_PASSES = (
    cleanup,
    decompose_sdpa,
    fuse_sdpa,
    simplify_attention,
    replace_with_triton,
    fuse_rms_norm,
    fuse_layer_norm,
    fuse_rope,
    fuse_experts,
    fold_batch_norm,
    merge_lora,
    merge_linears,
    quantize_fp8,
    quantize_weights,
    fuse_quant,
    fuse_decode,
    fuse_epilogue,
    tensor_parallel,
)
BUILTIN: Mapping[str, Pass] = MappingProxyType({each.name: each for each in _PASSES})

__all__ = [
    "BUILTIN",
    "calibrate",
    "cleanup",
    "decompose_sdpa",
    "fold_batch_norm",
    "fuse_decode",
    "fuse_epilogue",
    "fuse_experts",
    "fuse_layer_norm",
    "fuse_quant",
    "fuse_rms_norm",
    "fuse_rope",
    "fuse_sdpa",
    "merge_linears",
    "merge_lora",
    "quantize_fp8",
    "quantize_weights",
    "replace_with_triton",
    "simplify_attention",
    "tensor_parallel",
]
