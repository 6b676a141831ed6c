"""Greedy decoding and plain sampling, with the host running ahead of the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.ops.availability import triton_problem
from fxsurgery.parallel import job
from fxsurgery.runtime.decoding import Decoder

Choose = Callable[[Tensor, Tensor], Tensor]  # The next tokens, from the text and the logits.

_STEPS_BETWEEN_LOOKS = 8


class _Steps:
    """Once ``decode`` is recorded, tokens and logits stay in its graph's own tensors."""

    def __init__(
        self, decoder: Decoder, text: Tensor, logits: Tensor, choose: Choose | None
    ) -> None:
        self._decoder, self._text, self._logits, self._choose = decoder, text, logits, choose
        self._tokens = text.new_empty(text.shape[0])
        self._replay: Callable[[], None] | None = None
        self._has_kernel = text.is_cuda and not choose and not triton_problem(text.device)

    def choose(self, place: int) -> None:
        self._choose_here(place)
        if self._decoder.is_share:  # Ranks have their own generators, and may round differently.
            self._text[:, place] = self._tokens.copy_(job.from_first_rank(self._tokens))

    def _choose_here(self, place: int) -> None:
        if self._has_kernel and self._logits.stride(1) == 1:
            from fxsurgery.kernels.decode.greedy import choose_greedily

            with torch.cuda.device(self._text.device):
                return choose_greedily(self._logits, self._text, place, self._tokens)
        text, logits = self._text[:, :place], self._logits
        chosen = self._choose(text, logits) if self._choose else logits.argmax(-1)
        self._text[:, place] = self._tokens.copy_(chosen)

    def advance(self) -> None:
        if self._replay:
            return self._replay()
        self._logits = self._decoder.step(self._tokens)
        if self._decoder.recording:
            recording, rows = self._decoder.recording(), len(self._tokens)
            (tokens,), (logits,) = recording.inputs.values(), recording.results
            self._tokens, self._logits = tokens[:rows, 0], logits[:rows, -1]
            self._replay = recording.graph.replay


def continued(
    decoder: Decoder,
    logits: Tensor,
    prompt: Tensor,
    length: int,
    choose: Choose | None,
    ends: Tensor | None,
    padding: Tensor | None,
) -> Tensor:
    """The prompt and the tokens after it, until each row has one of ``ends``.

    Without ``choose`` it is greedy. The host learns of the end late, and cuts the rest off.
    """
    start = prompt.shape[1]
    text = F.pad(prompt.to(decoder.device, torch.int64), (0, length - start)).contiguous()
    every = _STEPS_BETWEEN_LOOKS if text.is_cuda else 1
    has_ended: Callable[[], bool] = bool
    steps = _Steps(decoder, text, logits, choose)
    for place in range(start, length):
        steps.choose(place)
        if place + 1 == length or has_ended():
            break
        if ends is not None and (place + 1 - start) % every == 0:
            has_ended = _later(_is_end(text[:, start : place + 1], ends).any(1).all())
            if not text.is_cuda and has_ended():
                break
        steps.advance()
    if ends is None or padding is None:
        return text
    new = text[:, start : place + 1]
    is_end = _is_end(new, ends)
    is_past = is_end.cumsum(1) > is_end
    new.copy_(torch.where(is_past, padding, new))
    return text[:, : start + int((~is_past).sum(1).max())]


def _is_end(tokens: Tensor, ends: Tensor) -> Tensor:
    return (tokens.unsqueeze(-1) == ends).any(-1)


def _later(flag: Tensor) -> Callable[[], Any]:
    """Reads the flag without waiting for the work that is queued after this call."""
    if not flag.is_cuda:
        return flag.item
    copy, done = flag.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(flag.device))

    def read() -> Any:
        done.synchronize()
        return copy.item()

    return read
