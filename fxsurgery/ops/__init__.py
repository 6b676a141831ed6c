"""The custom operators. Importing this registers them, and does not import Triton.

``<name>_unfit`` takes an operator's arguments, real or fake, and says why its kernel cannot.
"""

from fxsurgery.ops.epilogue import linear_epilogue, linear_epilogue_unfit
from fxsurgery.ops.gating import gated, gated_quantize, gated_quantize_unfit, gated_unfit
from fxsurgery.ops.linear import scaled_linear, scaled_linear_unfit
from fxsurgery.ops.norms import (
    add_rms_norm,
    add_rms_norm_quantize,
    add_rms_norm_quantize_unfit,
    add_rms_norm_unfit,
    layer_norm,
    layer_norm_unfit,
    rms_norm,
    rms_norm_quantize,
    rms_norm_quantize_unfit,
    rms_norm_unfit,
)
from fxsurgery.ops.preconditions import OperandError
from fxsurgery.ops.quantization import quantize, quantize_unfit
from fxsurgery.ops.rotary import rope, rope_unfit
from fxsurgery.ops.scheme import QuantScheme
from fxsurgery.ops.sdpa import attention, attention_unfit
from fxsurgery.ops.serving import (
    silu_and_mul,
    silu_and_mul_quant,
    silu_and_mul_quant_unfit,
    silu_and_mul_unfit,
    static_scaled_fp8_quant,
    static_scaled_fp8_quant_unfit,
)

__all__ = [
    "OperandError",
    "QuantScheme",
    "add_rms_norm",
    "add_rms_norm_quantize",
    "add_rms_norm_quantize_unfit",
    "add_rms_norm_unfit",
    "attention",
    "attention_unfit",
    "gated",
    "gated_quantize",
    "gated_quantize_unfit",
    "gated_unfit",
    "layer_norm",
    "layer_norm_unfit",
    "linear_epilogue",
    "linear_epilogue_unfit",
    "quantize",
    "quantize_unfit",
    "rms_norm",
    "rms_norm_quantize",
    "rms_norm_quantize_unfit",
    "rms_norm_unfit",
    "rope",
    "rope_unfit",
    "scaled_linear",
    "scaled_linear_unfit",
    "silu_and_mul",
    "silu_and_mul_quant",
    "silu_and_mul_quant_unfit",
    "silu_and_mul_unfit",
    "static_scaled_fp8_quant",
    "static_scaled_fp8_quant_unfit",
]
