"""The whole model's loss against the original, as the search for precisions measures it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.generation import ENCODE, PREFILL
from fxsurgery.progress import progress
from fxsurgery.runtime import running
from fxsurgery.timing import stopwatch
from fxsurgery.verify import outputs
from fxsurgery.verify.generation import Text
from fxsurgery.verify.outputs import OutputComparison, Outputs

_TOKENS_ONE_BY_ONE = 31


def compared(
    original: Bundle,
    changed: Bundle,
    batches: Mapping[str, Sequence[Inputs]],
    device: torch.device,
    label: str,
) -> list[OutputComparison]:
    found: list[OutputComparison] = []
    total = sum(map(len, batches.values()))
    with running.measuring_on(device), progress("Measuring the loss", total) as advance:
        for entry, calls in batches.items():
            for index, call in enumerate(calls):
                was, now = (_outputs(each, entry, call, device) for each in (original, changed))
                found += outputs.comparisons(was, now, None, f"{label} {index}")
                advance()
    return found


def _outputs(bundle: Bundle, entry: str, call: Inputs, device: torch.device) -> Outputs:
    program = bundle[entry]
    if not bundle.generates:
        return outputs.of(program, running.Runner(device), call)
    logits = next(iter(outputs.result_nodes(program).values()))
    if nodes.shape_of(nodes.value_of(logits))[1] != 1:
        return {"logits": outputs.of(program, running.Runner(device), call)["output"]}
    return {"logits": _last_logits(bundle, call, device)}


def _last_logits(bundle: Bundle, call: Inputs, device: torch.device) -> Tensor:
    """One position says little, so the end of the prompt is fed token by token."""
    ids, mask = running.on_device(bundle[PREFILL].calling.flatten(*call), device)
    source = (bundle[ENCODE].example_inputs or ((),))[0] if ENCODE in bundle else ()
    fed = min(_TOKENS_ONE_BY_ONE, int(mask.sum(1).min()) // 2)
    text = Text(ids, mask, ids.shape[1] - fed, tuple(running.on_device(source, device)))
    return text.logits(stopwatch.module_on(bundle, stopwatch.Form(), device, {})._decoder())
