"""A prompt, and the text that the original and the current program make of it, side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fxsurgery.errors import SurgeryError
from fxsurgery.ir.bundle import Bundle
from fxsurgery.progress import progress
from fxsurgery.rewrite import Step
from fxsurgery.runtime import running
from fxsurgery.timing.stopwatch import PLAIN, module_on
from fxsurgery.view.workbench.card import Card

if TYPE_CHECKING:
    from fxsurgery.view.workbench.controller import Controller

_NEW_TOKENS = 32


@dataclass(frozen=True)
class _Run:
    """``shared`` counts the tokens before the first that differs. It is None if none does."""

    prompt: str
    texts: list[dict[str, str]]
    count: int
    shared: int | None
    history: tuple[Step, ...]


class PromptCard(Card):
    name = "prompt"

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._run: _Run | None = None

    @property
    def _takes_text(self) -> bool:
        entries = self.surgery.entries
        return entries.generates and entries.generation.input_name == "input_ids"

    def on_prompt(self, text: str) -> None:
        s, (name, tokenizer) = self.surgery, self._tokenizer()
        ids = tokenizer(text, return_tensors="pt").input_ids
        if not text.strip() or not ids.numel():
            raise SurgeryError("The prompt is empty. Type some text first.")
        count = max(min(_NEW_TOKENS, s.entries.generation.max_length - ids.shape[1]), 1)

        def work() -> None:
            bundles = [s._bundles[0], *[s.entries] * bool(s.steps)]
            with progress("generate", count * len(bundles)) as advance:
                runs = [_greedy(bundle, ids, count, advance) for bundle in bundles]
            shared = None if runs[0] == runs[-1] else _in_common(*runs)
            texts = [
                _in_parts(tokenizer, tokens, shared) | {"title": title}
                for title, tokens in (("Original", runs[0]), ("Current", runs[-1]))
            ]
            self._run = _Run(text, texts, len(runs[-1]), shared, s.steps)

        given = f"**{name}({text!r}, return_tensors='pt')"
        code = f"s.module().generate({given}, max_new_tokens={count}, do_sample=False)"
        self.controller.measure("Generating", code, work, self)

    def _tokenizer(self) -> tuple[str, Any]:
        import transformers

        found = {
            name: value
            for name, value in self.controller.namespace.items()
            if isinstance(value, transformers.PreTrainedTokenizerBase) and not name.startswith("_")
        }
        if "tokenizer" not in found and len(found) != 1:
            problem = f"several tokenizers ({', '.join(found)})" if found else "no tokenizer"
            raise SurgeryError(
                f"The notebook has {problem}. Run tokenizer = AutoTokenizer.from_pretrained(...)."
            )
        name = "tokenizer" if "tokenizer" in found else next(iter(found))
        return name, found[name]

    def content(self) -> dict[str, Any] | None:
        if not self._takes_text:
            return None
        run = self._run
        field = {"label": "Prompt", "value": run.prompt if run else "", "button": "Generate"}
        shown: dict[str, Any] = {"field": {**field, "do": "prompt"}}
        if run is None:
            return shown | {"headline": "Compare the text before and after your steps"}
        if run.shared is None:
            shown |= {"headline": f"The same {run.count} tokens", "tone": "good"}
        else:
            shown["headline"] = f"New token {run.shared + 1} is the first that differs"
            shown["notes"] = ["Rounding alone can tip a near tie. Verify says if a step is wrong."]
        is_stale = run.history != self.surgery.steps
        return shown | {"texts": run.texts, "stale": "The history has changed since." * is_stale}


def _greedy(bundle: Bundle, ids: torch.Tensor, count: int, advance: Any) -> list[int]:
    def each_token(text: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        advance()  # A cancel is heard here.
        return torch.zeros_like(text[:, 0], dtype=torch.bool)

    device = running.choose_device(bundle.first, None)
    module: Any = module_on(bundle, PLAIN, device, {})
    given = {"input_ids": ids.to(device), "attention_mask": torch.ones_like(ids, device=device)}
    options = {"do_sample": False, "num_beams": 1, "stopping_criteria": [each_token]}
    text = module.generate(**given, **options, max_new_tokens=count)[0]
    return list(text[1 if module.config.is_encoder_decoder else ids.shape[1] :].tolist())


def _in_parts(tokenizer: Any, tokens: list[int], shared: int | None) -> dict[str, str]:
    """Tokens are decoded together, since a character or a space may depend on its neighbours."""
    whole = tokenizer.decode(tokens)
    counts = (len(tokens),) * 2 if shared is None else (shared, shared + 1)
    start, end = (_in_common(whole, tokenizer.decode(tokens[:n])) for n in counts)
    return {"before": whole[:start], "marked": whole[start:end], "after": whole[end:]}


def _in_common(a: Sequence[Any], b: Sequence[Any]) -> int:
    different = (place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(different, min(len(a), len(b)))
