"""The custom operators. Importing this registers them, and does not import Triton."""

from fxsurgery.ops.epilogue import linear_epilogue
from fxsurgery.ops.gating import gated, gated_quantize
from fxsurgery.ops.linear import scaled_linear
from fxsurgery.ops.norms import (
    add_rms_norm,
    add_rms_norm_quantize,
    layer_norm,
    rms_norm,
    rms_norm_quantize,
)
from fxsurgery.ops.preconditions import OperandError
from fxsurgery.ops.quantization import quantize
from fxsurgery.ops.rotary import rope
from fxsurgery.ops.scheme import QuantScheme
from fxsurgery.ops.sdpa import attention
from fxsurgery.ops.serving import silu_and_mul, silu_and_mul_quant, static_scaled_fp8_quant

__all__ = [
    "OperandError",
    "QuantScheme",
    "add_rms_norm",
    "add_rms_norm_quantize",
    "attention",
    "gated",
    "gated_quantize",
    "layer_norm",
    "linear_epilogue",
    "quantize",
    "rms_norm",
    "rms_norm_quantize",
    "rope",
    "scaled_linear",
    "silu_and_mul",
    "silu_and_mul_quant",
    "static_scaled_fp8_quant",
]
