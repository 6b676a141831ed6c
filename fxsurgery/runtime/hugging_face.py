"""Hugging Face's ``generate``, on a model without weights whose forward drives a ``Decoder``."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.generation import EosTokenCriteria, GenerationMode, MaxLengthCriteria
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from fxsurgery.errors import SurgeryError
from fxsurgery.ir.generation import Generation
from fxsurgery.parallel import job
from fxsurgery.runtime.decoding import Decoder
from fxsurgery.runtime.fast_loop import continued
from fxsurgery.runtime.shared_loop import agree_on_request, in_step

_CACHE = ALL_CACHE_NAMES[0]  # Its keyword differs between releases.
_MODES = ("GREEDY_SEARCH", "SAMPLE", "BEAM_SEARCH", "BEAM_SAMPLE")
_NOT_CAPTURED = (
    *("cache", "past_key_values", "inputs_embeds", "decoder_inputs_embeds", "encoder_outputs"),
    *("position_ids", "assistant_model", "return_token_timestamps"),
)
_NOT_CONFIGURABLE = ("output_attentions", "output_hidden_states", "no_speech_threshold")


def generator_for(generation: Generation) -> Any:
    config = generation.config
    known = config.get("model_type") in transformers.CONFIG_MAPPING
    config_class = transformers.CONFIG_MAPPING[config["model_type"]] if known else None
    own = generation.model_class and getattr(transformers, generation.model_class, None)
    if generation.model_class and not (isinstance(own, type) and issubclass(own, _BASES)):
        raise SurgeryError(
            f"generate needs {generation.model_class!r:.60}, which transformers "
            f"{transformers.__version__} does not have. Install the release that was captured."
        )
    given = (config_class or transformers.PretrainedConfig).from_dict(copy.deepcopy(config))
    with torch.device("meta"):
        generator = _generator_class(own or None)(given)
    generator.main_input_name = generation.input_name
    settings = {**generation.generation_config, "_from_model_config": False}
    if biases := settings.get("sequence_bias"):  # As a list, it could not name token 0.
        settings["sequence_bias"] = {tuple(tokens): bias for tokens, bias in biases}
    generator.generation_config = transformers.GenerationConfig.from_dict(copy.deepcopy(settings))
    generator.lock = threading.Lock()
    return generator.eval()


_BASES = (transformers.PreTrainedModel, transformers.GenerationMixin)


@functools.cache
def _generator_class(model_class: type | None) -> Any:
    return type("Generator", (_Generator, *([model_class] if model_class else _BASES)), {})


class _Deferred(nn.Module):
    """Gives the encoder's input for its output. It runs once that is repeated for the beams."""

    def __init__(self, input_name: str) -> None:
        super().__init__()
        self._input_name = input_name

    def forward(self, **given: Any) -> Any:
        return BaseModelOutput(last_hidden_state=given[self._input_name])


class _Running(transformers.Cache):
    """What the loop takes for the cache."""

    is_croppable = False

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(layers=[])
        self.decoder = decoder

    def reorder_cache(self, beam_idx: Any) -> None:
        self.decoder.reorder(beam_idx)


class _Generator:
    """Goes before the model's class, or ``PreTrainedModel``, whose methods it overrides."""

    lock: threading.Lock
    config: Any
    main_input_name: str
    _new_decoder: Callable[[], Decoder]
    _device: torch.device
    _is_running = False

    def run(self, new_decoder: Callable[[], Decoder], /, *args: Any, **kwargs: Any) -> Any:
        _refuse([name for name in _NOT_CAPTURED if _is_set(kwargs.get(name))])
        _refuse([name for name in _NOT_CONFIGURABLE if _is_set(kwargs.get(name))])
        # There is one cache.
        with self.lock, torch.no_grad():
            self._new_decoder, self._device = new_decoder, new_decoder().device
            try:
                return self.generate(*args, **kwargs)  # type: ignore[attr-defined]
            finally:
                del self._new_decoder

    @property
    def device(self) -> torch.device:
        return self._device

    def get_encoder(self, *_: Any, **__: Any) -> nn.Module:
        return _Deferred(self.main_input_name)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        input_features: Tensor | None = None,
        **others: Any,
    ) -> Any:
        ids, mask, source = input_ids, attention_mask, tuple[Tensor, ...]()
        if self.config.is_encoder_decoder:
            inputs = encoder_outputs["last_hidden_state"] if encoder_outputs else input_features
            source = tuple(each for each in (inputs, attention_mask) if each is not None)
            ids, mask = decoder_input_ids, decoder_attention_mask
        assert ids is not None
        running = others.get(_CACHE)
        if not isinstance(running, _Running):  # As Whisper's detection of the language calls it.
            _refuse(["a logits processor that calls the model"] * self._is_running)
            running = _Running(self._new_decoder())
        decoder = running.decoder
        logits = decoder.step(ids[:, -1]) if decoder.length else decoder.start(ids, mask, source)
        logits = job.from_first_rank(logits) if decoder.is_share else logits
        return ModelOutput({"logits": logits.unsqueeze(1), _CACHE: running})

    def _validate_model_kwargs(self, given: dict[str, Any]) -> None:
        """Hugging Face's check would pass some that no entry reads, and call the others typos."""
        taken = {*inspect.signature(self.forward).parameters, "logits_to_keep"}
        if unread := [
            name for name, value in given.items() if _is_set(value) and name not in taken
        ]:
            raise SurgeryError(
                f"{unread[0]} is no option of generate, and the captured entries take only tokens "
                "and their mask. Check its spelling, leave it out, or use the model itself."
            )

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        return {**kwargs, "decoder_" * self.config.is_encoder_decoder + "input_ids": input_ids}

    def _prepare_cache_for_generation(self, config: Any, *_: Any, **__: Any) -> None:
        _refuse([name for name in _NOT_CONFIGURABLE if _is_set(getattr(config, name, None))])
        if (mode := config.get_generation_mode()) not in [GenerationMode[name] for name in _MODES]:
            _refuse([mode.value.replace("_", " ")])
        config.prefill_chunk_size, config.disable_compile = None, True

    def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
        config, criteria = kwargs["generation_config"], kwargs["stopping_criteria"]
        is_plain = (
            all(type(each) in (MaxLengthCriteria, EosTokenCriteria) for each in criteria)
            and all(
                type(p).__module__.startswith("transformers.") for p in kwargs["logits_processor"]
            )
            and not (config.return_dict_in_generate or kwargs.get("streamer"))
        )
        return self._looped(super()._sample, input_ids, kwargs, is_plain)  # type: ignore[misc]

    def _beam_search(self, input_ids: Tensor, **kwargs: Any) -> Any:
        return self._looped(super()._beam_search, input_ids, kwargs)  # type: ignore[misc]

    def _looped(
        self,
        loop: Callable[..., Any],
        input_ids: Tensor,
        kwargs: dict[str, Any],
        is_plain: bool = False,
    ) -> Any:
        decoder = self._new_decoder()
        if decoder.is_share:
            is_plain = agree_on_request(input_ids, kwargs, is_plain)
            loop = in_step(loop, decoder.device)
        loop = self._without_waiting if is_plain else loop
        decoder.check(input_ids.shape[0], kwargs["stopping_criteria"].max_length)
        self._is_running = True
        try:
            result = loop(input_ids, **{**kwargs, _CACHE: _Running(decoder)})
        finally:
            self._is_running = False
        if isinstance(result, Tensor):
            return result
        return type(result)(**{key: value for key, value in result.items() if key != _CACHE})

    def _without_waiting(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Tensor:
        def choose(text: Tensor, logits: Tensor) -> Tensor:
            logits = logits_processor(text, logits.to(torch.float32, copy=True))
            if generation_config.do_sample:
                return torch.multinomial(logits.softmax(-1), 1).squeeze(1)
            return logits.argmax(-1)

        decoder = kwargs[_CACHE].decoder
        given = [each.eos_token_id for each in stopping_criteria if hasattr(each, "eos_token_id")]
        ends = torch.cat([each.to(self.device).flatten() for each in given]) if given else None
        padding = generation_config._pad_token_tensor.to(self.device) if given else None
        logits = self.forward(**self.prepare_inputs_for_generation(input_ids, **kwargs))["logits"]
        length = stopping_criteria.max_length
        chooser = choose if logits_processor or generation_config.do_sample else None
        text = continued(decoder, logits[:, -1], input_ids, length, chooser, ends, padding)
        return text.to(input_ids.device)


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def _refuse(what: list[str]) -> None:
    if what:
        raise SurgeryError(
            f"The captured entries take tokens and give logits, over a cache of their own, so "
            f"generate cannot do {what[0]}. Leave that out, or use the model itself."
        )
