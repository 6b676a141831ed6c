"""Check the entries for generation over a run of tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxsurgery.capture.generation import longest_sequence, random_tokens
from fxsurgery.capture.state import undone_afterwards
from fxsurgery.errors import CaptureError
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.generation import CACHE, ENCODE, POSITION, SLOTS
from fxsurgery.runtime.decoding import Decoder
from fxsurgery.runtime.module import ProgramModule

_PROMPT, _STEPS = 11, 5
# Two right runs in half precision differ by a few percent in a deep model with random weights.
_MOST_ERROR = {torch.bfloat16: 0.25, torch.float16: 0.05}
_MOST_ERROR_OTHERWISE = 2e-3
_CONSPICUOUS = 3e4  # It shows among thousands of values, and float16 holds it.


class Text(NamedTuple):
    """The first ``prompt`` tokens go in together, and the others one by one."""

    ids: Tensor
    mask: Tensor
    prompt: int
    source: tuple[Tensor, ...]

    def logits(self, decoder: Decoder) -> Tensor:
        first = decoder.start(self.ids[:, : self.prompt], self.mask[:, : self.prompt], self.source)
        later = map(decoder.step, self.ids[:, self.prompt :].t().contiguous())
        return torch.stack([first, *later], 1)


def check_against_model(bundle: Bundle, model: Any) -> None:
    """Refuse a capture whose steps do not give what the model gives for the whole text at once."""
    if model.device.type == "meta":
        return
    generation = bundle.generation
    length = min(_PROMPT + _STEPS, longest_sequence(model.config, generation.max_length))
    ids = random_tokens(model.config, generation.batch, length, seed=2).to(model.device)
    source = (bundle[ENCODE].example_inputs or ((),))[0] if ENCODE in bundle else ()
    text = Text(ids, torch.ones_like(ids), max(length - _STEPS, length // 2), source)
    given = dict(zip((generation.input_name, "attention_mask"), source, strict=False))
    given["decoder_input_ids" if source else "input_ids"] = ids
    with torch.no_grad():
        with undone_afterwards(model, model.device):
            expected = model(**given, use_cache=False).logits[:, text.prompt - 1 :]
        found = text.logits(ProgramModule(bundle)._decoder())
    if error := _difference(found, expected, model.dtype):
        raise CaptureError(
            f"Token by token, the capture of {bundle.first.name} gives logits that differ by "
            f"{error:.1%} from the model's own. The model keeps something of its past outside its "
            "cache, or reads the cache's size. Surgery(model, inputs) captures it without a cache."
        )
    with torch.no_grad():
        _check_windows(bundle, model, ids[:, :1])


def _check_windows(bundle: Bundle, model: Any, token: Tensor) -> None:
    """Our cache keeps every slot, so the model's mask must hide those that its own would drop."""
    from fxsurgery.capture.cached_model import windows_of

    windows = windows_of(model, longest_sequence(model.config, bundle.generation.max_length))

    def logits(window: int, oldest_value: float) -> Any:
        module = ProgramModule(bundle)
        held = dict(module.named_buffers())
        held[POSITION].fill_(window)
        for index in (index for index, own in windows.items() if own == window):
            for name, value in zip(SLOTS, (0.0, oldest_value), strict=True):
                if (cache := held.get(f"{CACHE}.layers.{index}.{name}")) is not None:
                    cache[:, :, 0] = value
        return module.decode(token)

    for window in sorted(set(windows.values())):
        if _difference(logits(window, _CONSPICUOUS), logits(window, 0.0), model.dtype):
            raise CaptureError(
                f"The cache of {bundle.first.name} keeps only {window} keys, but its mask does not "
                f"hide the earlier ones, so longer texts would differ. Pass max_length={window}."
            )


def _difference(found: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The relative error of some logits if it is more than rounding, and otherwise 0."""
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    # In half precision a router may choose another expert for a token here and there.
    error = float(errors.median() if dtype in _MOST_ERROR else errors.max())
    return 0.0 if error <= _MOST_ERROR.get(dtype, _MOST_ERROR_OTHERWISE) else error
