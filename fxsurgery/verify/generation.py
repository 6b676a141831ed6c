"""Check the entries for generation over a run of tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxsurgery.capture.generation import longest_sequence, random_tokens
from fxsurgery.capture.state import undone_afterwards
from fxsurgery.errors import CaptureError
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.generation import CACHE, ENCODE, POSITION, SLOTS
from fxsurgery.runtime.decoding import Decoder
from fxsurgery.runtime.module import ProgramModule
from fxsurgery.verify.noise import perturbed

_PROMPT, _STEPS = 11, 5
# Two right runs in half precision differ by a few percent in a deep model with random weights.
# Between these two errors, what rounding does to the model at hand decides.
_HARMLESS = {torch.bfloat16: 0.02, torch.float16: 0.0025}
_MOST_ERROR = {torch.bfloat16: 0.25, torch.float16: 0.05}
_HARMLESS_OTHERWISE, _TIMES_ROUNDING = 2e-3, 3.0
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


@torch.no_grad()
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

    def at_once() -> Any:
        with undone_afterwards(model, model.device):
            return model(**given, use_cache=False).logits[:, text.prompt - 1 :]

    expected, found = at_once(), text.logits(ProgramModule(bundle)._decoder())
    error, most = _difference(found, expected, model.dtype), 0.0
    if error and model.dtype in _MOST_ERROR:
        with _rounding_otherwise(model):
            rounding = _distance(at_once(), expected, model.dtype)
        most = min(_MOST_ERROR[model.dtype], _TIMES_ROUNDING * rounding)
    if not error <= most:
        raise CaptureError(
            f"Token by token, the capture of {bundle.first.name} gives logits that differ by "
            f"{error:.1%} from the model's own. The model keeps something of its past outside its "
            "cache, or reads the cache's size. If its attention has a window, try a max_length "
            "within that. Surgery(model, inputs) captures it without a cache."
        )
    _check_windows(bundle, model, ids[:, :1])


@contextmanager
def _rounding_otherwise(model: nn.Module) -> Iterator[None]:
    """The result of each innermost module moves by about a step of its dtype."""
    seeds = itertools.count()

    def moved(_: nn.Module, args: Any, result: Any) -> Any:
        is_rounded = isinstance(result, Tensor) and result.dtype in _MOST_ERROR
        return perturbed(result, next(seeds), slack=2.0).to(result.dtype) if is_rounded else None

    with ExitStack() as stack:
        for module in model.modules():
            if next(module.children(), None) is None:
                stack.enter_context(module.register_forward_hook(moved))
        yield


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


def _distance(found: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    # In half precision a router may choose another expert for a token here and there.
    return float(errors.median() if dtype in _MOST_ERROR else errors.max())


def _difference(found: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The relative error of some logits, or 0 if it is harmless."""
    error = _distance(found, expected, dtype)
    return 0.0 if error <= _HARMLESS.get(dtype, _HARMLESS_OTHERWISE) else error
