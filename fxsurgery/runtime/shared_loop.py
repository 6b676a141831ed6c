"""Keep the ranks of a split model on one text while Hugging Face's loops generate it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from fxsurgery.errors import SurgeryError
from fxsurgery.parallel import job, likeness

# They change what a rank returns, and not which steps it takes.
_OWN_SETTINGS = ("return_dict_in_generate", "output_scores", "output_logits")


def agree_on_request(input_ids: Tensor, kwargs: dict[str, Any], is_plain: bool) -> bool:
    """Whether all ranks can take the plain loop. One with a streamer holds the others back."""
    source = (kwargs.get("encoder_outputs") or {}).get("last_hidden_state")
    prompt = likeness.checksum([input_ids, kwargs.get("attention_mask"), source], sampled=False)
    settings = {
        name: repr(value)
        for name, value in kwargs["generation_config"].to_dict().items()
        if name not in _OWN_SETTINGS and not name.startswith("_")
    }
    found = job.exchange("generate", ({"prompts": prompt, **settings}, is_plain))
    for rank, (theirs, _) in enumerate(found):
        for name in (name for name, value in found[0][0].items() if theirs.get(name) != value):
            raise SurgeryError(
                f"Ranks 0 and {rank} called generate with different {name}. The ranks of a split "
                "model work on one request together, so give them all the same."
            )
    return all(each for _, each in found)


def in_step(loop: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The loop with rank 0's random numbers. It ends on all ranks once any would end it."""

    def run(input_ids: Tensor, stopping_criteria: Any, **kwargs: Any) -> Any:
        with job.same_draws(device):
            return loop(input_ids, stopping_criteria=_Together(stopping_criteria), **kwargs)

    return run


class _Together(transformers.StoppingCriteriaList):
    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        ended: Tensor = super().__call__(input_ids, *args, **kwargs)
        found = job.exchange("a token", (input_ids[:, -1].tolist(), ended.tolist()))
        for rank in (rank for rank, (tokens, _) in enumerate(found) if tokens != found[0][0]):
            raise SurgeryError(
                f"Ranks 0 and {rank} chose different tokens from the same logits. Give all ranks "
                "the same logits processors, and draw random numbers from PyTorch alone."
            )
        return ended.new_tensor([theirs for _, theirs in found]).any(0)
