"""The custom operators. Importing this registers them, and does not import Triton."""

from fxsurgery.ops.band_attention import structured_attention
from fxsurgery.ops.butterflies import hadamard
from fxsurgery.ops.convolution import conv_epilogue
from fxsurgery.ops.epilogue import linear_epilogue
from fxsurgery.ops.few_rows import decode_linear
from fxsurgery.ops.gating import gated, gated_quantize
from fxsurgery.ops.group_norm import group_norm_silu
from fxsurgery.ops.linear import scaled_linear
from fxsurgery.ops.mixture import experts, packed_experts
from fxsurgery.ops.norms import (
    add_layer_norm,
    add_rms_norm,
    add_rms_norm_quantize,
    layer_norm,
    modulated_layer_norm,
    rms_norm,
    rms_norm_quantize,
)
from fxsurgery.ops.one_query import append_and_attend, decode_attention
from fxsurgery.ops.packing import dequantize
from fxsurgery.ops.preconditions import OperandError
from fxsurgery.ops.quantization import quantize
from fxsurgery.ops.rotation import rope, rotary
from fxsurgery.ops.scheme import QuantScheme
from fxsurgery.ops.sdpa import attention
from fxsurgery.ops.serving import silu_and_mul, silu_and_mul_quant, static_scaled_fp8_quant
from fxsurgery.ops.weight_only import packed_epilogue, packed_linear

__all__ = [
    "OperandError",
    "QuantScheme",
    "add_layer_norm",
    "add_rms_norm",
    "add_rms_norm_quantize",
    "append_and_attend",
    "attention",
    "conv_epilogue",
    "decode_attention",
    "decode_linear",
    "dequantize",
    "experts",
    "gated",
    "gated_quantize",
    "group_norm_silu",
    "hadamard",
    "layer_norm",
    "linear_epilogue",
    "modulated_layer_norm",
    "packed_epilogue",
    "packed_experts",
    "packed_linear",
    "quantize",
    "rms_norm",
    "rms_norm_quantize",
    "rope",
    "rotary",
    "scaled_linear",
    "silu_and_mul",
    "silu_and_mul_quant",
    "static_scaled_fp8_quant",
    "structured_attention",
]
