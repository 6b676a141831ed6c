"""Where and on what a program is run for measurement."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import nodes
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.generation import PREFILL
from fxsurgery.ir.interpreter import Interpreter
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.ir.stored import handles
from fxsurgery.progress import checkpoint

Device = torch.device | str | None


class NodeError(SurgeryError):
    """An operator raised while a graph was being run."""

    def __init__(self, node: Node, error: Exception) -> None:
        super().__init__(f"{node.name} ({nodes.op_name(node)}) raised {first_line(error)}")
        self.node = node


class Runner(Interpreter):
    """Brings each weight to the device only for its use, and says which node raised."""

    device: torch.device

    def call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        checkpoint()
        if nodes.is_metadata_check(node):
            return None
        try:
            return self.compute(node, *on_device((args, kwargs), self.device))
        except (NodeError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise NodeError(node, error) from error

    def compute(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return super().call(node, args, kwargs)


def on_device(values: Any, device: torch.device) -> Any:
    return torch.fx.node.map_aggregate(
        values, lambda value: value.to(device) if isinstance(value, Tensor) else value
    )


def choose_device(program: Program, device: Device) -> torch.device:
    """The device asked for; or else the program's accelerator, a GPU, or the CPU."""
    if any(getattr(weight, "is_meta", False) for weight in handles(program.weights).values()):
        raise SurgeryError(
            f"{program.name} is on the meta device, so it has no values to measure. "
            "Replay the steps on the model with its real weights."
        )
    if device is None:
        on_gpu = program.device.type == "cuda"
        device = program.device if on_gpu else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise SurgeryError(f"{device!r} is not a device. Pass 'cpu' or 'cuda'.") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise SurgeryError(f"Cannot measure on {chosen}. Pass device='cpu' or 'cuda'.")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise SurgeryError(f"This machine has no device {chosen}. Pass device='cpu'.")
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


@contextmanager
def measuring_on(device: torch.device) -> Iterator[None]:
    """No gradients, ``device`` current, and the user's random state put back afterwards."""
    gpus = [device] if device.type == "cuda" else []
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=gpus),
            torch.cuda.device(device if gpus else -1),
        ):
            yield
    except torch.OutOfMemoryError as error:
        raise SurgeryError(
            f"{device} ran out of memory. Pass smaller inputs=, or device='cpu'."
        ) from error


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield


def input_sets(program: Program, inputs: Any) -> list[Inputs]:
    """One call's inputs, or a list of several calls'; by default the example's."""
    if inputs is None:
        program.flat_inputs(lazy=True)
        assert program.example_inputs is not None
        return [program.example_inputs]
    if program.generation is not None and program.entry == PREFILL:
        inputs = _with_masks(inputs)
    if not isinstance(inputs, list):
        return [program.one_call(inputs)]
    if not inputs:
        raise SurgeryError("inputs= is an empty list. Leave it out to use the example inputs.")
    if len(inputs) == len(program.user_inputs) > 1 and all(isinstance(x, Tensor) for x in inputs):
        return [program.one_call(tuple(inputs))]
    return [program.one_call(each) for each in inputs]


def _with_masks(prompts: Any) -> Any:
    """Token ids that come alone have no padding."""
    if isinstance(prompts, Tensor):
        return prompts, torch.ones_like(prompts)
    if not isinstance(prompts, list):
        return prompts
    is_one_call = len(prompts) == 2 and isinstance(prompts[1], Tensor) and prompts[1].max() <= 1
    return prompts if is_one_call else list(map(_with_masks, prompts))


def arguments_for(
    program: Program, inputs: Inputs, device: torch.device, *, lazy: bool = False
) -> list[Any]:
    """A value for each placeholder."""
    return program.flat_inputs(copied_inputs(inputs, device), lazy=lazy)


def copied_inputs(inputs: Inputs, device: torch.device) -> Inputs:
    """Copies on the device, which a write or a faulty kernel may spoil."""

    def copy(x: Tensor) -> Tensor:
        return laid_out_like(x, unexpanded(x.detach()).to(device))

    copies: Inputs = pytree.tree_map_only(Tensor, copy, inputs)
    return copies


def unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def laid_out_like(like: Tensor, values: Tensor) -> Tensor:
    """A copy of unexpanded ``values`` with the strides of ``like``, which a kernel must honour."""
    axes = sorted((s, n) for s, n in zip(like.stride(), values.shape, strict=True) if n > 1)
    # Windows that overlap, as from unfold, cannot hold just any values.
    if any(outer < stride * size for (stride, size), (outer, _) in itertools.pairwise(axes)):
        return values.clone().expand(like.shape)
    return values.new_empty_strided(values.shape, like.stride()).copy_(values).expand(like.shape)
