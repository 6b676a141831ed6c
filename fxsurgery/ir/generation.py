"""What makes a bundle one that generates text: its entries, its cache, and the model's settings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

ENCODE, PREFILL, DECODE = "encode", "prefill", "decode"

# The state's keys lie under CACHE. Every tensor there but POSITION has the batch as its first axis.
CACHE = "cache"
POSITION = "cache.position"  # How many slots are filled.
VISIBLE = "cache.visible"  # For each slot: False if it holds padding.
SLOTS = ("keys", "values")  # The last part of the key of a [batch, heads, slots, size] tensor.
# A buffer without elements, during capture: the decoder asks for the encoded source's sizes alone.
ENCODED_LIKE = "encoded_like"


@dataclass(frozen=True, eq=False)
class Generation:
    """``config`` and ``generation_config`` are transformers' own, as JSON data.

    ``model_class`` names a class of transformers whose ``generate`` is its own, as Whisper's is.
    """

    max_length: int
    batch: int
    input_name: str
    model_class: str | None
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @property
    def entries(self) -> tuple[str, ...]:
        return (*[ENCODE] * bool(self.config.get("is_encoder_decoder")), PREFILL, DECODE)
