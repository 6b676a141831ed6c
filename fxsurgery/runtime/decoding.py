"""Drive the entries of a module for generation: a prompt, then one token at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.errors import SurgeryError
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.generation import CACHE, DECODE, ENCODE, POSITION, PREFILL, SLOTS, VISIBLE
from fxsurgery.runtime.cuda_graph import Recording


class Decoder:
    """One batch of texts. It may have fewer rows than the cache; its last row then fills the rest.

    ``run(entry, *inputs)`` calls an entry, and ``state`` holds the tensors that the entries write.
    ``recording`` gives the CUDA graph that ``decode`` last replayed, if it is one.
    ``is_share`` says that other ranks decode the same texts.
    """

    def __init__(
        self,
        bundle: Bundle,
        run: Callable[..., Tensor],
        state: Mapping[str, Tensor],
        recording: Callable[[], Recording] | None = None,
        is_share: bool = False,
    ) -> None:
        self._bundle, self._run, self._limits = bundle, run, bundle.generation
        self._cache = {key: value for key, value in state.items() if key.startswith(f"{CACHE}.")}
        self.device = self._cache[POSITION].device
        self.length = self._rows = 0
        self.recording, self.is_share = recording, is_share

    def check(self, rows: int, length: int) -> None:
        if rows > self._limits.batch:
            raise SurgeryError(
                f"This takes {rows} rows (prompts, times beams or returned sequences), and the "
                f"cache has batch={self._limits.batch}. Capture the model with batch={rows}."
            )
        if length > self._limits.max_length:
            raise SurgeryError(
                f"The prompt and the new tokens are up to {length} long, and the cache has "
                f"max_length={self._limits.max_length}. Lower max_new_tokens, or capture the "
                f"model with max_length={length}."
            )

    def start(
        self, ids: Tensor, mask: Tensor | None = None, source: tuple[Tensor, ...] = ()
    ) -> Tensor:
        """Logits after a prompt, from a clean cache. ``source`` is the encoder's input and mask."""
        self._rows, self.length = ids.shape
        self.check(self._rows, self.length)
        ids = self._filled(ids.long())
        mask = torch.ones_like(ids) if mask is None else self._filled(mask.long())
        source = self._fitted(*map(self._filled, source)) if source else ()
        # A model whose code branches on the length, or loops over it, takes only some lengths.
        lengths = range(self.length, 0, -1)
        taken = next((n for n in lengths if self._takes(PREFILL, ids[:, :n], mask[:, :n])), 0)
        if taken < self.length and not mask[:, max(taken - 1, 0) :].all():
            raise SurgeryError(
                f"This model's prefill takes {taken} of these {self.length} tokens at once, and "
                "the others cannot hold padding. Generate from prompts of one length."
            )
        torch._foreach_zero_(list(self._cache.values()))  # A NaN would pass any mask.
        self._cache[VISIBLE].fill_(True)
        if source:
            self._run(ENCODE, *source)
        if taken:
            logits = self._run(PREFILL, ids[:, :taken], mask[:, :taken])
        for place in range(taken, self.length):
            logits = self._run(DECODE, ids[:, place : place + 1])
        return logits[: self._rows, -1]

    def step(self, tokens: Tensor) -> Tensor:
        """Logits after one more token in each row."""
        self.length += 1
        self.check(self._rows, self.length)
        return self._run(DECODE, self._filled(tokens.view(-1, 1)))[: self._rows, -1]

    def reorder(self, rows: Tensor) -> None:
        """Let each row go on from the row named, as beams do."""
        rows = self._filled(rows)
        for key, tensor in self._cache.items():
            # Beams change places only within one source.
            if tensor.dim() and not key.startswith(f"{CACHE}.cross."):
                used = tensor[:, :, : self.length] if key.endswith(SLOTS) else tensor
                used.copy_(used.index_select(0, rows))

    def _filled(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device)
        missing = self._limits.batch - tensor.shape[0]
        return torch.cat([tensor, *[tensor[-1:]] * missing]) if missing else tensor

    def _takes(self, entry: str, *inputs: Tensor) -> bool:
        try:
            self._bundle[entry].check_inputs(inputs)
        except SurgeryError:
            return False
        return True

    def _fitted(self, inputs: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        if inputs.is_floating_point():
            self._bundle[ENCODE].check_inputs([inputs])
            return (inputs,)
        self.check(self._rows, inputs.shape[1])
        given = inputs.long(), torch.ones_like(inputs).long() if mask is None else mask.long()
        return given if self._takes(ENCODE, *given) else tuple(F.pad(t, (0, 1)) for t in given)
