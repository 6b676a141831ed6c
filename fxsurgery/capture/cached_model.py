"""A Hugging Face model with its own static cache, whose tensors are buffers."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from fxsurgery.errors import CaptureError
from fxsurgery.ir.generation import CACHE, ENCODED_LIKE, POSITION, SLOTS, VISIBLE

Writes = dict[str, Tensor]  # The next value of each buffer that changes, by its key.

WAY_OUT = "Surgery(model, inputs) captures it without a cache."
_POSITION_IDS, _ENCODED_VISIBLE = "cache.position_ids", "cache.encoded_visible"
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_RECURRENT = ("conv_states", "recurrent_states")
# Others, such as those that compress their keys, keep more than these tensors and a position.
_FOLLOWED = {
    *("StaticLayer", "StaticSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"),
    "LinearAttentionAndStaticFullAttentionLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer",
}


class CachedModel(nn.Module):
    """Holds the model's weights under their own names.

    An entry gives its result and its writes, and changes nothing: export then need not trace it a
    second time to make it functional. ``keep`` makes the writes, and so the buffers.
    """

    model_itself: Any

    def __init__(self, model: Any, max_length: int, logits_to_keep: int) -> None:
        super().__init__()
        name, self._takes = type(model).__name__, inspect.signature(model.forward).parameters
        self._keyword = next((each for each in _CACHE_KEYWORDS if each in self._takes), "")
        if not self._keyword:
            raise CaptureError(f"{name} takes no cache of transformers' own kind. {WAY_OUT}")
        if hasattr(model, CACHE):
            raise CaptureError(f"{name} has an attribute {CACHE!r}, the state's name. Rename it.")
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = copy.copy(vars(model)[table])
        # Export swaps the tensors in these tables, so the model must read the same ones.
        stand_in = vars(self)["model_itself"] = copy.copy(model)
        vars(stand_in).update(_parameters=self._parameters, _buffers=self._buffers)
        self.training = False
        self._max_length, self._logits_to_keep = max_length, logits_to_keep
        self._is_seq2seq = bool(model.config.is_encoder_decoder)
        self._has_position_ids = "position_ids" in self._takes and not self._is_seq2seq
        self._layers = _static_layers(model, max_length)
        self.only_attends = not any(hasattr(layer, _RECURRENT[0]) for layer in self._layers)

    def prefill(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Writes]:
        """Start anew with a prompt, padded on the left."""
        length, options = input_ids.shape[1], {}
        writes = {
            POSITION: input_ids.new_ones(()) * length,
            VISIBLE: self._widened(attention_mask, True),
        }
        if self._has_position_ids:
            counted = attention_mask.cumsum(-1) - 1
            options["position_ids"] = counted.masked_fill(attention_mask == 0, 0)
            writes[_POSITION_IDS] = options["position_ids"][:, -1:] + 1
        keep = self._logits_to_keep
        return self._logits(input_ids, attention_mask, None, writes, keep, options), writes

    def decode(self, input_ids: Tensor) -> tuple[Tensor, Writes]:
        """Go on by one token in each row."""
        slot, writes, options = self._held(POSITION), dict[str, Tensor](), {}
        if self._has_position_ids:
            options["position_ids"] = self._held(_POSITION_IDS)
        # Without keys, a model takes a mask for one over the new token.
        has_keys = any(isinstance(layer, cache_utils.StaticLayer) for layer in self._layers)
        logits = self._logits(
            input_ids, self._held(VISIBLE) if has_keys else None, slot, writes, 1, options
        )
        for key in (POSITION, *[_POSITION_IDS] * self._has_position_ids):
            writes[key] = self._held(key) + 1
        return logits, writes

    def encode(self, inputs: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, Writes]:
        """Run the encoder, and keep the keys and values that the decoder makes of its result."""
        given, writes = {}, {}
        if attention_mask is not None:
            given["attention_mask"] = attention_mask
            writes[_ENCODED_VISIBLE] = self._widened(attention_mask, False)
        encoded = self.model_itself.get_encoder()(inputs, **given)[0]
        batch, length, width = encoded.shape
        length = length if attention_mask is None else self._max_length
        writes[ENCODED_LIKE] = encoded.new_zeros(0, length, width)
        # Only a step of the decoder says how it makes them. The rest of that step is dead code.
        caches = transformers.DynamicCache(), self._cross_cache(length, writes)
        self.model_itself(
            encoder_outputs=BaseModelOutput(encoded),
            decoder_input_ids=encoded.new_zeros(batch, 1, dtype=torch.int64),
            use_cache=True,
            **given,
            **{self._keyword: transformers.EncoderDecoderCache(*caches)},
        )
        return encoded, writes

    def keep(self, writes: Writes) -> None:
        for key, value in writes.items():
            *path, name = key.split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            owner.register_buffer(name, value.clone(memory_format=torch.contiguous_format))

    def _held(self, key: str) -> Any:
        owner: Any = self
        for part in key.split("."):
            owner = getattr(owner, part, None)
        return owner

    def _widened(self, mask: Tensor, beyond: bool) -> Tensor:
        whole = mask.new_full((mask.shape[0], self._max_length), beyond, dtype=torch.bool)
        return whole.index_copy(1, torch.arange(mask.shape[1], device=mask.device), mask != 0)

    def _logits(
        self,
        ids: Tensor,
        mask: Tensor | None,
        slot: Tensor | None,
        writes: Writes,
        keep: int,
        options: dict[str, Any],
    ) -> Tensor:
        cache = own = self._own_cache(slot, ids, writes)
        if self._is_seq2seq:
            like = self._held(ENCODED_LIKE)
            shape = (ids.shape[0], *like.shape[1:])
            cache = transformers.EncoderDecoderCache(own, self._cross_cache(shape[1], writes))
            cache.is_updated = dict.fromkeys(cache.is_updated, True)
            options |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
            options["encoder_outputs"] = BaseModelOutput(ids.new_zeros(shape, dtype=like.dtype))
            options["attention_mask"] = self._held(_ENCODED_VISIBLE)
        else:
            options |= {"input_ids": ids, "attention_mask": mask}
        if "logits_to_keep" in self._takes:
            options["logits_to_keep"] = keep
        options |= {self._keyword: cache, "use_cache": True, "return_dict": True}
        logits: Tensor = self.model_itself(**options).logits
        for index, layer in enumerate(own.layers):
            for kind, place, key in _recurrent_places(layer, index):
                if (value := getattr(layer, kind)[place]) is not None:
                    writes[key] = value
        return logits if "logits_to_keep" in self._takes else logits[:, -keep:]

    def _cross_cache(self, length: int, writes: Writes) -> Any:
        layers = [cache_utils.StaticLayer(length) for _ in self._layers]
        for index, layer in enumerate(layers):
            self._give_slots(layer, f"{CACHE}.cross.{index}", length, None, writes)
        return transformers.Cache(layers=layers)

    def _own_cache(self, slot: Tensor | None, ids: Tensor, writes: Writes) -> Any:
        """New layers, as a prompt finds them or, with a ``slot``, as it has left them."""
        layers = list(map(copy.copy, self._layers))
        for index, layer in enumerate(layers):
            for name, value in list(vars(layer).items()):
                if isinstance(value, dict):
                    setattr(layer, name, dict(value))
                elif isinstance(value, Tensor):  # A counter of its own.
                    setattr(layer, name, ids.new_zeros(()) if slot is None else slot.clone())
            for kind, place, key in _recurrent_places(layer, index):
                if slot is not None and (held := self._held(key)) is not None:
                    _resume(layer, kind, place, held.clone())
            if isinstance(layer, cache_utils.StaticLayer):
                self._give_slots(layer, f"{CACHE}.layers.{index}", self._max_length, slot, writes)
        cache = object.__new__(transformers.StaticCache)
        transformers.Cache.__init__(cache, layers=layers)
        return cache

    def _give_slots(
        self, layer: Any, path: str, length: int, slot: Tensor | None, writes: Writes
    ) -> None:
        """Replace a static layer's counters, one of which counts in Python, by ``slot``.

        A window is then the mask's job alone. Without a ``slot`` the layer takes a prompt, which
        attends to its own keys, so that its cost does not depend on the cache's size.
        """

        def update(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            at = torch.arange(keys.shape[2], device=keys.device) if slot is None else slot.view(1)
            for name, new in zip(SLOTS, (keys, values), strict=True):
                held = getattr(layer, name)
                held = new.new_zeros(*new.shape[:2], length, new.shape[3]) if held is None else held
                writes[f"{path}.{name}"] = held.index_copy(2, at, new)
                setattr(layer, name, writes[f"{path}.{name}"])
            return (keys, values) if slot is None else (layer.keys, layer.values)

        layer.keys, layer.values = (self._held(f"{path}.{name}") for name in SLOTS)
        layer.update = update
        layer.get_seq_length = lambda: 0 if slot is None else slot
        layer.get_mask_sizes = lambda queries: (queries if slot is None else length, 0)


def _static_layers(model: Any, max_length: int) -> list[Any]:
    name = type(model).__name__
    try:
        layers = transformers.StaticCache(model.config, max_cache_len=max_length).layers
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CaptureError(
            f"transformers has no static cache for {name} ({error!r:.100}). {WAY_OUT}"
        ) from error
    if unknown := sorted({type(layer).__name__ for layer in layers} - _FOLLOWED):
        raise CaptureError(
            f"{name} keeps its past in {' and '.join(unknown)}, which a capture cannot follow. "
            + WAY_OUT
        )
    return list(layers)


def windows_of(model: Any, max_length: int) -> dict[int, int]:
    """For each layer whose own cache forgets keys before ``max_length``: how many it keeps."""
    layers = enumerate(_static_layers(model, max_length))
    kept = {index: getattr(layer, "max_cache_len", None) for index, layer in layers}
    return {index: count for index, count in kept.items() if count and count < max_length}


def _recurrent_places(layer: Any, index: int) -> Iterator[tuple[str, int, str]]:
    for kind in _RECURRENT:
        for place in getattr(layer, kind, ()):
            yield kind, place, f"{CACHE}.layers.{index}.{kind}_{place}"


def _resume(layer: Any, kind: str, place: int, value: Tensor) -> None:
    getattr(layer, kind)[place] = value
    getattr(layer, f"is_{kind}_initialized")[place] = layer.has_previous_state[place] = True
    layer.device = value.device
    if kind == "conv_states":
        layer.conv_kernel_size[place], layer.dtype = value.shape[-1], value.dtype
