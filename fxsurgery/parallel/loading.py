"""Give a program that was captured on the meta device its weights, or one rank's parts of them."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import collectives, graphs, nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.generation import CACHE, DECODE
from fxsurgery.ir.interpreter import Interpreter, retargeted
from fxsurgery.ir.placement import REPLICATED, Sharding
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.parallel import likeness
from fxsurgery.parallel.checkpoints import Checkpoint, computed_buffers
from fxsurgery.parallel.fakes import Fakes
from fxsurgery.parallel.replaying import NewHistory, take_again
from fxsurgery.parallel.weights import by_key
from fxsurgery.progress import progress
from fxsurgery.rewrite.step import Step


def with_weights(
    bundles: Sequence[Bundle],
    steps: Sequence[Step],
    path: str | os.PathLike[str],
    device: Any,
    model: Any,
    new_history: NewHistory,
) -> Any:
    """A history that starts after the split, if there is one, and has the later steps again."""
    start = next((n for n in range(len(steps) + 1) if bundles[n].first.sharding), 0)
    bundle, chosen = bundles[start], _device(device)
    if not any(getattr(weight, "is_meta", False) for weight in by_key(bundle).values()):
        raise SurgeryError(
            f"{bundle.first.name} has its weights. To read them from files, make the model under "
            "`with torch.device('meta')` and capture that."
        )
    reader = _Reader(bundle, Checkpoint(path), model)
    programs = []
    with progress("Reading weights", sum(len(p.weights) for p in bundle.values())) as advance:
        for program in bundle.values():
            moved, weights = _moved(program, chosen), {}
            for name in program.weights:
                place = getattr(nodes.value_of(moved.nodes[name]), "device", chosen)
                weights[name] = reader.weight(str(program.input_specs[name].target), place)
                advance()
            programs.append(dataclasses.replace(moved, weights=weights))
    if sharding := bundle.first.sharding:
        checksum = likeness.checksum(reader.checkpoint.samples, sampled=False)
        sharding = dataclasses.replace(sharding, checksum=checksum)
    loaded = Bundle(dataclasses.replace(program, sharding=sharding) for program in programs)
    if loaded.generates:
        _fill_cache(loaded)
    history = new_history(loaded)
    for step in steps[start:]:
        take_again(history, step)
    return history


def _device(given: Any) -> torch.device:
    try:
        return torch.empty(0, device=given).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise SurgeryError(f"This machine has no device {given!r}. Pass device='cpu'.") from error


class _Reader:
    def __init__(self, bundle: Bundle, checkpoint: Checkpoint, model: Any) -> None:
        self.checkpoint, self._bundle, self._model = checkpoint, bundle, model
        self._empty, self._read = by_key(bundle), dict[int, Any]()
        self._sharding = bundle.first.sharding or Sharding({}, {}, {}, "")
        self._rank = bundle.share.rank if bundle.share else 0
        self._ties: dict[int, list[str]] = defaultdict(list)
        for key, weight in self._empty.items():
            self._ties[id(weight)].append(key)

    @cached_property
    def _buffers(self) -> dict[str, Tensor]:
        return computed_buffers(self._bundle.first, self._model)

    def weight(self, key: str, device: torch.device) -> Any:
        empty = self._empty[key]
        if isinstance(empty, Tensor) and id(empty) not in self._read:
            value = (self._value(key, device) if empty.is_meta else empty).to(device)
            is_parameter = isinstance(empty, nn.Parameter)
            self._read[id(empty)] = nn.Parameter(value, False) if is_parameter else value
        return self._read.get(id(empty), empty)

    def _value(self, key: str, device: torch.device) -> Tensor:
        empty, sharding = self._empty[key], self._sharding
        placement = sharding.placements.get(key, REPLICATED)
        if not empty.numel() or (self._bundle.generates and key.startswith(f"{CACHE}.")):
            return torch.zeros_like(empty, device=device)
        source = sharding.sources.get(key, key)
        if source != key and not sharding.placements[source]:
            return placement.take(self.weight(source, device).detach(), self._rank).contiguous()
        if name := self.checkpoint.find([source, *self._ties[id(self._empty[source])]]):
            shape = sharding.shapes.get(source, empty.shape)
            return self.checkpoint.read(name, shape, empty.dtype, placement, self._rank)
        if not isinstance(empty, nn.Parameter) and source in self._buffers:
            return placement.take(self._buffers[source], self._rank).to(empty.dtype).contiguous()
        raise self.checkpoint.missing(source)


def _moved(program: Program, device: torch.device) -> Program:
    """The program as if it had been captured on the device, with weights still to be put in."""
    graph_module = graphs.copy_graph_module(program.graph_module)
    fakes = Fakes(mode := shims.fake_mode_of(program.graph))

    def there(value: Tensor) -> Tensor:
        place = device if value.device.type == "meta" else value.device
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=place)

    with shims.outside_any_trace(), shims.computing_metadata(mode):
        for node in graphs.all_nodes(graph_module):
            given: list[Any] = []
            fx.node.map_aggregate((node.args, node.kwargs), given.append)
            if not any(isinstance(each, torch.device) and each.type != "meta" for each in given):
                node.target, node.args, node.kwargs = retargeted(
                    node.target, node.args, node.kwargs, device
                )
            if nodes.op_name(node) == "wrap_with_autocast" and node.args[0] == "meta":
                node.update_arg(0, device.type)
            if _can_be_recomputed(node):  # A device's own kernels may lay results out differently.
                _recompute(node, fakes, device)
            elif "val" in node.meta:
                node.meta["val"] = pytree.tree_map_only(Tensor, there, node.meta["val"])
    examples = _examples(program, device)
    return dataclasses.replace(program, graph_module=graph_module, example_inputs=examples)


def _recompute(node: Node, fakes: Fakes, device: torch.device) -> None:
    try:
        if device.type == "cpu" and node.target is torch.ops.aten.histc.default:
            _count_floats(node, fakes)
        fakes.compute(node)
    except RuntimeError as error:
        raise SurgeryError(
            f"{node.name} was captured on the meta device, and does not run on {device} "
            f"({first_line(error)}). Choose another device=, or capture the model with its weights."
        ) from error


def _count_floats(histc: Node, fakes: Fakes) -> None:
    """Experts count their tokens as integers, unless they see the CPU, whose histc takes none."""
    cast = nodes.arguments(histc)["self"]
    # The counts become floats too, which a sum with a dtype of its own hides.
    hidden = all(
        nodes.op_name(user) == "cumsum" and nodes.arguments(user)["dtype"] for user in histc.users
    )
    if hidden and not nodes.value_of(cast).is_floating_point():
        source = cast.args[0] if nodes.op_name(cast) in ("to", "_to_copy") else cast
        with histc.graph.inserting_before(histc):
            floats = histc.graph.call_function(torch.ops.aten.to.dtype, (source, torch.float32))
        floats.meta = dict(histc.meta)
        fakes.compute(floats)
        histc.replace_input_with(cast, floats)


def _can_be_recomputed(node: Node) -> bool:
    holds_tensors = any(map(torch.is_tensor, pytree.tree_leaves(nodes.value_of(node))))
    return holds_tensors and nodes.is_aten(node) and "unbacked_bindings" not in node.meta


def _examples(program: Program, device: torch.device) -> Any:
    """Values for example inputs that have none: tokens for an embedding, ones for a mask."""
    if program.example_inputs is None:
        return None
    generator = torch.Generator().manual_seed(0)

    def example(node: Node, like: Any) -> Any:
        if not isinstance(like, Tensor) or not like.is_meta:
            return like
        if like.is_floating_point():
            values = torch.randn(like.shape, generator=generator, device="cpu")
        elif tables := nodes.embedding_tables(node):
            count = nodes.value_of(tables[0]).shape[0]
            values = torch.randint(count, like.shape, generator=generator, device="cpu")
        else:
            values = torch.ones(like.shape, device="cpu")
        return torch.empty_like(like, device=device).copy_(values)

    given = program.calling.flatten(*program.example_inputs)
    return pytree.tree_unflatten(
        list(map(example, program.user_inputs, given)), program.calling.in_spec
    )


def _fill_cache(bundle: Bundle) -> None:
    """As the example prompt leaves it, so that ``decode`` has real work to measure."""
    with torch.no_grad(), collectives.alone():
        for program in (each for each in bundle.values() if each.entry != DECODE):
            results = Interpreter().run(program.graph_module, program.flat_inputs())
            for index, name in program.written.items():
                program.weights[name].copy_(results[index])
