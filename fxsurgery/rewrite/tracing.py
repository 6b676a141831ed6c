"""Trace a PyTorch function on the fake values of a site, leaving the program untouched."""

from __future__ import annotations

import functools
import operator
import os
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from fxsurgery.errors import first_line
from fxsurgery.ir import functional, graphs, nodes, shims
from fxsurgery.ir.dialect import Dialect
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.shims import OpOverload, pytree
from fxsurgery.rewrite.reader import GraphReader, is_idle
from fxsurgery.rewrite.refusal import Refused, refuse, require

aten = torch.ops.aten
_LIBRARY_FOLDERS = (
    torch.__path__[0] + os.sep,
    os.path.dirname(__file__),
    os.path.dirname(shims.__file__),
)
_LOWERING_ROUNDS = 8

_LIBRARY = torch.library.Library("fxsurgery_trace", "FRAGMENT")
_LIBRARY.define("precomputed(Tensor value, str name) -> Tensor")
_LIBRARY.impl(
    "precomputed",
    lambda value, name: value.clone(memory_format=torch.contiguous_format),
    "CompositeExplicitAutograd",
)
PRECOMPUTED = torch.ops.fxsurgery_trace.precomputed.default


def precomputed(value: torch.Tensor, name: str = "weight") -> torch.Tensor:
    """In a replacement: compute ``value`` once from the real weights and store it as a new one."""
    require(name.isidentifier(), f"{name!r} cannot name a weight: use a Python identifier")
    return PRECOMPUTED(value, name)


@dataclass(frozen=True, eq=False)
class Fragment:
    """A traced function: one placeholder for each node among its arguments, flat results.

    ``written`` are the placeholders that it changed in place before it was made functional.
    ``assumptions`` are facts about dynamic sizes that held for the example only.
    ``effects`` name its calls whose value nothing reads, such as assertions: the graph lacks them.
    """

    graph_module: GraphModule
    written: frozenset[int] = frozenset()
    assumptions: tuple[str, ...] = ()
    effects: tuple[str, ...] = ()

    @functools.cached_property
    def inputs(self) -> list[Node]:
        return graphs.placeholders(self.graph_module.graph)

    @functools.cached_property
    def results(self) -> Sequence[Any]:
        results: Any = self.graph_module.graph.output_node().args[0]
        return results

    @functools.cached_property
    def run_time_nodes(self) -> list[Node]:
        """What is left to do in each run, once the new weights are known."""
        results = [result for result in self.results if isinstance(result, Node)]
        return graphs.ancestors(results, stop=[*self.inputs, *self._stored])

    @functools.cached_property
    def new_weights(self) -> list[Node]:
        readers = {*self.run_time_nodes, self.graph_module.graph.output_node()}
        return [node for node in self._stored if not readers.isdisjoint(node.users)]

    @functools.cached_property
    def _stored(self) -> list[Node]:
        return [
            node
            for node in self.graph_module.graph.nodes
            if nodes.operator_of(node) is PRECOMPUTED
            or (node.op == "get_attr" and nodes.is_tensor(node))
        ]


class Tracer:
    """Traces for one graph. Sites with equal shapes and literals share one trace."""

    def __init__(self, reader: GraphReader) -> None:
        self._reader = reader
        self._done: dict[Hashable, Any] = {}
        self._keys: dict[Node, Hashable] = {}
        self._kept_alive: list[Any] = []

    def trace(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        lower: bool,
        role: str,
        strided: bool = False,
    ) -> Fragment:
        """Raises ``Refused`` if the function cannot be traced here."""

        def run() -> Fragment:
            mode = shims.scratch_mode(self._reader.fake_mode)
            flat, values = self._flattened(function, args, kwargs, mode)
            values = [unfoldable(value, mode) for value in values] if strided else values
            dialect, symbols = self._reader.dialect, shims.symbol_count(mode)
            with blamed_on(role):
                fragment = trace_flat(
                    flat, values, mode, dialect if lower else None, self._reader.operators
                )
                require(
                    shims.symbol_count(mode) == symbols,
                    f"the {role} makes a size that depends on data, which cannot be spliced in",
                )
                if fragment.assumptions:
                    fragment = replace(fragment, assumptions=self._new(fragment.assumptions))
                if dialect.convert is None:
                    return fragment
                with shims.outside_any_trace():
                    converted = _tidied(dialect.convert(fragment.graph_module), mode)
            return replace(fragment, graph_module=converted)

        return self._once((function, lower, strided, self._key((args, kwargs))), run)

    def holds(self, condition: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
        """Evaluate a condition on fake values. It must hold for every allowed size."""

        def run() -> bool:
            mode = shims.scratch_mode(self._reader.fake_mode)
            flat, values = self._flattened(lambda **k: bool(condition(**k)), (), kwargs, mode)
            with blamed_on("condition"), shims.outside_any_trace(), mode:
                (verdict,) = flat(*values)
            assumed = " and ".join(shims.assumptions(mode))
            require(
                not (verdict and assumed),
                f"the condition holds only while {assumed}, and that size is dynamic",
            )
            return bool(verdict)

        return bool(self._once((condition, self._key(kwargs)), run))

    def _new(self, assumptions: Sequence[str]) -> tuple[str, ...]:
        """Leave out that attention's keys and values are equally many: export never records it."""
        needed: set[str] = set()
        sdpa = aten.scaled_dot_product_attention.default
        calls = self._reader.graph.find_nodes(op="call_function", target=sdpa)
        found = ([nodes.value_of(x).shape[-2] for x in call.args[1:3]] for call in calls)
        for lengths in {str(lengths): lengths for lengths in found}.values():
            for pair in (lengths, lengths[::-1]):
                mode = shims.scratch_mode(self._reader.fake_mode)
                if operator.eq(*shims.rebuilt_in(mode, pair)):
                    needed.update(shims.assumptions(mode))
        return tuple(each for each in assumptions if each not in needed)

    def _once(self, key: Hashable, run: Callable[[], Any]) -> Any:
        if key not in self._done:
            try:
                with tracing_lock():
                    self._done[key] = run()
            except Refused as refused:
                self._done[key] = refused
        outcome = self._done[key]
        if isinstance(outcome, Refused):
            raise Refused(outcome.reason, outcome.error)
        return outcome

    def _flattened(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        mode: shims.FakeTensorMode,
    ) -> tuple[Callable[..., Any], list[Any]]:
        def flat(*values: Any) -> tuple[Any, ...]:
            remaining = iter(values)
            bound: Any = fx.map_arg((args, kwargs), lambda _: next(remaining))
            with _KeepingRealTensors():
                return tuple(pytree.tree_leaves(function(*bound[0], **bound[1])))

        with shims.outside_any_trace():
            return flat, [
                shims.rebuilt_in(mode, nodes.value_of(n)) for n in nodes.operands(args, kwargs)
            ]

    def _key(self, argument: Any) -> Hashable:
        if isinstance(argument, Node):
            if argument not in self._keys:
                value = nodes.value_of(argument)
                self._keys[argument] = (Node, nodes.type_of(value), nodes.layout_of(value))
            return self._keys[argument]
        if isinstance(argument, tuple | list):
            return tuple(map(self._key, argument))
        if isinstance(argument, Mapping):
            return (dict, *((name, self._key(value)) for name, value in argument.items()))
        if isinstance(argument, (*shims.SYMBOLIC, shims.FakeTensor)):
            refuse(
                "a fake value was passed to the replacement: pass its node, and read sizes inside"
            )
        if isinstance(argument, bool | int | float):
            return repr(argument)
        if isinstance(argument, torch.Tensor) or not isinstance(argument, Hashable):
            self._kept_alive.append(argument)
            return (id, id(argument))
        return (type(argument), argument)


class _KeepingRealTensors(TorchFunctionMode):
    """A fake mode lets some writes to a real tensor through, such as one in a closure."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        in_place = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__"
        target = args[0] if in_place and args else kwargs.get("out")
        require(
            type(target) not in (torch.Tensor, torch.nn.Parameter) or shims.is_fake(target),
            f"it writes to a tensor outside the graph ({name}), which no later run would do",
        )
        return func(*args, **kwargs)


def unfoldable(value: Any, mode: shims.FakeTensorMode) -> Any:
    """The value with its leading axes apart in memory: a product of it lowers to ``bmm``."""
    if not isinstance(value, torch.Tensor) or value.dim() < 3:
        return value
    with shims.outside_any_trace(), shims.computing_metadata(mode):
        return value.new_empty(value.transpose(0, 1).shape).transpose(0, 1)


@contextmanager
def blamed_on(role: str) -> Iterator[None]:
    """Turn an exception in a user's function into a refusal that points at their line."""
    try:
        with tracing_lock():  # It tells an interrupt from the errors that follow one.
            yield
    except Refused:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            frame
            for frame in frames
            if not frame.filename.startswith((*_LIBRARY_FOLDERS, "<string>"))
            and frame.name != "__exit__"
        ]
        where = f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
        if "DataDependent" in type(error).__name__:
            reason = f"the {role} needs a tensor's values{where}, but sees only shapes and dtypes"
            raise Refused(reason, error) from error
        raise Refused(f"the {role} raised {first_line(error)}{where}", error) from error


def trace_flat(
    function: Callable[..., Any],
    values: Sequence[Any],
    mode: shims.FakeTensorMode,
    lower_to: Dialect | None,
    present: set[Any],
) -> Fragment:
    """Trace without mutation. ``lower_to`` dissolves the operators that are not ``present``."""
    traced = shims.trace(function, values, mode)
    require(
        not any(map(nodes.is_triton_launch, graphs.all_nodes(traced))),
        "it launches a Triton kernel, which would have no reference to verify or export. "
        "Make the launcher an operator with @fxs.triton_kernel(reference), and call that",
    )
    effects = _lost_effects(traced.graph)
    written: frozenset[int] = frozenset()
    if _lost_track(traced) or not functional.remove_private_writes(traced):
        written = _written_inputs(traced.graph)
        traced = shims.trace(function, values, mode, functionalize=True)
        require(not _lost_track(traced), "tracing cannot follow one of its tensors to the inputs")
    traced = _tidied(traced, mode)
    for _ in range(_LOWERING_ROUNDS if lower_to else 0):
        assert lower_to is not None
        table = {
            op: decomposition
            for op in {node.target for node in traced.graph.nodes} - present - lower_to.preserved
            if isinstance(op, OpOverload) and (decomposition := lower_to.decomposition(op))
        }
        if not table:
            break
        before = [node.target for node in traced.graph.nodes]
        lowered = shims.trace(traced.forward, values, mode, decompositions=table)
        if not functional.remove_private_writes(lowered):
            lowered = shims.trace(lowered.forward, values, mode, functionalize=True)
        traced = _tidied(lowered, mode)
        if before == [node.target for node in traced.graph.nodes]:
            break
    return Fragment(traced, written, tuple(shims.assumptions(mode)), effects)


def _lost_track(traced: GraphModule) -> bool:
    """Whether a traced value became a constant, as happens around ``vmap`` in torch 2.16."""
    read = (node for node in graphs.all_nodes(traced) if node.op == "get_attr")
    return any(map(shims.is_fake, filter(torch.is_tensor, map(graphs.attribute, read))))


def _lost_effects(graph: fx.Graph) -> tuple[str, ...]:
    calls = [node for node in graph.nodes if isinstance(node.target, OpOverload)]
    kept = set(graphs.ancestors([graph.output_node(), *filter(nodes.writes, calls)]))
    lost = (node for node in calls if node not in kept and not is_idle(node))
    return tuple(map(nodes.op_name, filter(nodes.has_effect, lost)))


def _written_inputs(graph: fx.Graph) -> frozenset[int]:
    owners: set[Node] = set()
    for node in filter(nodes.writes, graph.nodes):
        named = nodes.arguments(node)
        for parameter in shims.schema(nodes.operator_of(node)).arguments:
            declared = parameter.alias_info is not None and parameter.alias_info.is_write
            if declared or parameter.name.startswith("running_"):
                owners.update(map(nodes.storage_owner, nodes.operands([named[parameter.name]], {})))
    return frozenset(i for i, node in enumerate(graphs.placeholders(graph)) if node in owners)


def _check_axis(node: Node) -> None:
    """Some fake kernels accept an axis that the real ones reject."""
    named = nodes.arguments(node)
    axis, operand = named.get("dim"), named.get("self")
    if isinstance(axis, int) and nodes.is_tensor(operand) and nodes.is_tensor(node):
        rank = max(nodes.value_of(operand).dim(), nodes.value_of(node).dim(), 1)
        require(-rank <= axis < rank, f"dim={axis} is out of range for {rank} dimensions")


def _tidied(traced: GraphModule, mode: shims.FakeTensorMode) -> GraphModule:
    """Drop what computes nothing, and spell scalar constants out so that they need no weight."""
    graph = traced.graph
    graph.set_codegen(fx.CodeGen())
    for node in reversed(graph.nodes):
        name = nodes.op_name(node)
        require(name != "_enter_autocast", "autocast cannot be spliced in: write the casts out")
        _check_axis(node)
        if node.op not in ("placeholder", "output") and not node.users:
            graph.erase_node(node)
        elif node.op == "get_attr" and isinstance(held := graphs.attribute(node), torch.Tensor):
            with shims.outside_any_trace():
                node.meta["val"] = shims.rebuilt_in(mode, held)
                number = held.item() if held.dim() == 0 and not held.is_meta else None
            if number is not None:
                with graph.inserting_before(node):
                    options: dict[str, Any] = {"dtype": held.dtype, "device": held.device}
                    spelled = graph.call_function(aten.scalar_tensor.default, (number,), options)
                spelled.meta = node.meta
                node.replace_all_uses_with(spelled)
                graph.erase_node(node)
    traced.recompile()
    return traced
