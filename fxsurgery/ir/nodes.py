"""Facts about one node, the same whether it is in ATen, edge or functionalised form."""

from __future__ import annotations

import functools
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from fxsurgery.ir import shims
from fxsurgery.ir.shims import SYMBOLIC, HigherOrderOperator, OpOverload, expression

_FUNCTIONALISING = ("auto_functionalized", "auto_functionalized_v2")
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n[ \t]*(.*)')
_GENERATED_FILE = "<eval_with_key>"
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
_CAPTURE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "capture")
# These may return their input although their schemas do not say so.
_UNDECLARED_ALIASES = frozenset(
    {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "type_as"}
    | {"_unsafe_view", "einsum", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors"}
    | {"unsafe_split", "unsafe_chunk", "meshgrid", "sum_to_size"}
)
# While they learn, these update their running statistics, and their schemas do not say so.
_UNDECLARED_WRITERS = ("batch_norm", "native_batch_norm", "instance_norm")
_COLLECTIVES = frozenset(
    {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}
    | {"_dtensor", "symm_mem"}
)
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.text}"


def is_edge_op(target: Any) -> bool:
    return unwrap(target) is not target


def unwrap(target: Any) -> Any:
    """The ATen (or custom) operator behind an edge operator."""
    inner = shims.wrapped_operator(target)
    return inner if isinstance(inner, OpOverload) else target


def as_operator(given: Any) -> Any:
    """The operator that a user names, perhaps by one of ``fxs.ops``, which holds its overload."""
    return given if shims.qualified_name(given) else getattr(given, "overload", given)


def is_functionalised(node: Node) -> bool:
    """Whether the node wraps a mutating custom op so that it returns new values instead."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() in _FUNCTIONALISING


def operator_of(node: Node) -> Any:
    """What the node calls, seen through edge and functionalising wrappers; None if no call."""
    if node.op != "call_function":
        return None
    return unwrap(node.args[0] if is_functionalised(node) else node.target)


@functools.cache
def operator_name(op: Any) -> str:
    """``linear`` for ATen's operators and Python's, ``namespace.name`` for the others."""
    op = unwrap(op)
    name = shims.qualified_name(op)
    return name.removeprefix("aten::").replace("::", ".") or getattr(op, "__name__", str(op))


def op_name(node: Node) -> str:
    op = operator_of(node)
    return node.op if op is None else operator_name(op)


@functools.cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: shims.default_of(argument) for argument in shims.schema(op).arguments}


def by_schema(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**_defaults(op), **dict(zip(_defaults(op), args, strict=False)), **kwargs}


def as_call(op: OpOverload, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of ``by_schema``."""
    given, declared = by_schema(op, (), named), shims.schema(op).arguments
    keywords = {each.name: given[each.name] for each in declared if each.kwarg_only}
    return tuple(given[each.name] for each in declared if not each.kwarg_only), keywords


def arguments(node: Node) -> dict[str, Any]:
    """The call's arguments by their schema names, defaults filled in."""
    op = operator_of(node)
    if not isinstance(op, OpOverload):
        return {**{f"arg{i}": arg for i, arg in enumerate(node.args)}, **node.kwargs}
    if not is_functionalised(node):
        return by_schema(op, node.args, node.kwargs)
    named = by_schema(op, (), node.kwargs)
    bases = named.pop("_all_bases", ())
    for name in _defaults(op):
        index = named.pop(f"_{name}_base_index", None)
        if index is not None:
            named[name] = bases[index]
    return named


def operands(args: Any, kwargs: Mapping[str, Any]) -> list[Node]:
    """The nodes among a call's arguments, in order and with repeats."""
    found: list[Node] = []
    map_arg((args, kwargs), found.append)
    return found


def value_of(argument: Any) -> Any:
    """A node's fake value; a literal is its own value."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def shape_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The sizes, in a form that can be compared without specialising a dynamic one."""
    return tuple(map(expression, tensor.shape))


def layout_of(value: Any) -> tuple[Any, ...]:
    """The strides that matter: those of axes longer than one."""
    if isinstance(value, tuple | list):
        return tuple(map(layout_of, value))
    if not isinstance(value, torch.Tensor):
        return ()
    axes = zip(shape_of(value), value.stride(), strict=True)
    return tuple(expression(stride) for size, stride in axes if size != 1)


def dense_order(value: Any) -> tuple[int, ...] | None:
    """The axes from outermost to innermost in memory; None unless it is a tensor without gaps."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    sizes, strides = (list(map(shims.example_size, x)) for x in (value.shape, value.stride()))
    if not all(type(number) is int for number in (*sizes, *strides)):
        return None
    long = [axis for axis, size in enumerate(sizes) if size != 1]
    ordered, step = sorted(long, key=lambda axis: -strides[axis]), 1
    for axis in reversed(ordered):
        if strides[axis] != step:
            return None
        step *= sizes[axis]
    channels_last = (0, *range(2, len(sizes)), 1)
    # oneDNN miscomputes such a weight unless its axes of size 1 have the usual strides too.
    if ordered != long and ordered == [axis for axis in channels_last if axis in long]:
        return channels_last
    places = dict(zip(long, ordered, strict=True))
    return tuple(places.get(axis, axis) for axis in range(len(sizes)))


def type_of(value: Any) -> Any:
    """Everything about a value that a replacement must keep, hashable."""
    if isinstance(value, torch.Tensor):
        return shape_of(value), value.dtype, value.device
    if isinstance(value, tuple | list):
        return tuple(map(type_of, value))
    return expression(value)


def common_dtype(left: Any, right: Any) -> torch.dtype:
    """The dtype to which PyTorch converts two operands before it compares them."""

    def like(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty((0,) * min(value.dim(), 1), dtype=value.dtype, device="meta")
        return value.node.pytype() if isinstance(value, SYMBOLIC) else type(value)()

    with shims.outside_any_trace():
        return torch.result_type(like(value_of(left)), like(value_of(right)))


def describe(value: Any) -> str:
    """``bf16[2, length, 64]`` for a tensor, and the like for other values."""
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        dtype = re.sub("^" + "|^".join(_SHORT_DTYPES), lambda m: _SHORT_DTYPES[m[0]], dtype)
        return f"{dtype}[{', '.join(map(shims.size_text, value.shape))}]"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))})"
    return shims.size_text(value) if isinstance(value, SYMBOLIC) else repr(value)


def module_calls(node: Node) -> dict[str, Any]:
    """Export's record of the calls around the node, less the one it invents for nodes it adds."""
    recorded = node.meta.get("nn_module_stack") or {}
    return {key: call for key, call in recorded.items() if key != _NO_MODULE}


def module_stack(node: Node) -> list[tuple[str, str]]:
    """``(path, class name)`` of each module around the node, outermost first, root left out."""
    entries = module_calls(node).values()
    return [(path, getattr(kind, "__name__", kind)) for path, kind in entries if path]


def module_path(node: Node) -> str:
    stack = module_stack(node)
    return stack[-1][0] if stack else ""


def is_within(path: str, pattern: str) -> bool:
    """Whether ``path`` is the module that ``pattern`` (a glob) names, or lies inside it."""
    if not pattern or path == pattern or path.startswith(pattern + "."):
        return True
    return fnmatchcase(path, pattern) or fnmatchcase(path, pattern + ".*")


def source_line(node: Node) -> SourceLine | None:
    """The innermost line of the model's own code that made the node."""
    frames = [
        SourceLine(file, int(line), text.strip())
        for file, line, text in _FRAME.findall(node.meta.get("stack_trace") or "")
        if not file.startswith(_GENERATED_FILE)
    ]
    frames = [frame for frame in frames if os.path.dirname(frame.file) != _CAPTURE_FOLDER]
    own = [frame for frame in frames if not frame.file.startswith(torch.__path__[0] + os.sep)]
    return (own or frames)[-1] if frames else None


def is_aten(node: Node) -> bool:
    """Whether the node calls one of PyTorch's own operators, or picks from a call's results."""
    op = operator_of(node)
    return op is operator.getitem or getattr(op, "namespace", "") in ("aten", "dim_order_ops")


def is_metadata_check(node: Node) -> bool:
    """An assertion about dtype or device that tracing has already proved."""
    return op_name(node) == "_assert_tensor_metadata"


@functools.cache
def may_write(op: Any) -> bool:
    """Whether some calls of the operator change one of their inputs in place."""
    if not isinstance(op, OpOverload):
        return False
    return shims.schema(op).is_mutable or operator_name(op) in _UNDECLARED_WRITERS


def writes(node: Node) -> bool:
    """Whether the node changes one of its inputs in place."""
    op = unwrap(node.target)
    if not isinstance(op, OpOverload) or not may_write(op):
        return False
    if operator_name(op) in _UNDECLARED_WRITERS:
        named = arguments(node)
        learning = named.get("training") or named.get("use_input_stats")
        return bool(learning) and named["running_mean"] is not None
    return True


def is_triton_launch(node: Node) -> bool:
    """A ``wrap_triton`` launch. It writes to its operands, and the graph does not say to which."""
    return op_name(node) == "triton_kernel_wrapper_mutation"


def needs_retracing(node: Node) -> bool:
    """Whether the node is Python that export recorded as it stands, and a retrace dissolves.

    ``vmap`` is calls that switch a mode on and off, so their order matters and no edge says so.
    A ``score_mod`` indexes a tensor through a Python class. A Triton launch hides its writes.
    """
    if is_triton_launch(node):
        return True
    if op_name(node) == "flat_apply":
        return any(isinstance(each, str) and each.endswith(".ModIndex") for each in node.args)
    return op_name(node) == "_vmap_increment_nesting" or shims.is_batched(value_of(node))


def is_random(node: Node) -> bool:
    op = operator_of(node)
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named: Mapping[str, Any] = arguments(node)
    if named.get("train") is False or named.get("training") is False:
        return False
    rate = named.get("dropout_p", named.get("p") if "dropout" in op_name(node) else None)
    return rate != 0


def is_used_draw(node: Node) -> bool:
    """Whether the node draws numbers that are used. Speech models draw some that never are."""
    return is_random(node) and bool(node.users or has_effect(node))


def embedding_tables(tokens: Node) -> list[Any]:
    """The tables in which the value, or a view of it, is looked up."""
    readers = (user for view in views_of(tokens) for user in view.users)
    return [user.args[0] for user in readers if op_name(user) == "embedding"]


def is_collective(node: Node) -> bool:
    """Whether the node talks to other ranks, which wait for it."""
    return getattr(operator_of(node), "namespace", "") in _COLLECTIVES


def reaches_outside(op: Any) -> bool:
    """Whether the operator is a collective, prints, or has a declared effect other than a check."""
    if not isinstance(op, OpOverload):
        return False
    if op.namespace in ("aten", "profiler"):
        return operator_name(op) == "_print"
    return op.namespace in _COLLECTIVES or shims.has_declared_effect(op)


def nested_nodes(node: Node) -> Iterator[Node]:
    """The nodes of the graphs that the node runs, such as ``cond``'s branches, at any depth."""
    for source in node.all_input_nodes if isinstance(node.target, HigherOrderOperator) else ():
        if source.op == "get_attr":
            held = operator.attrgetter(str(source.target))(node.graph.owning_module)
            for inner in held.graph.nodes if isinstance(held, GraphModule) else ():
                yield inner
                yield from nested_nodes(inner)


def has_effect(node: Node) -> bool:
    """Whether the node must stay although nothing reads its value."""
    if node.op != "call_function":
        return node.op != "get_attr"
    op = operator_of(node)
    if isinstance(op, OpOverload):
        if is_collective(node) or shims.has_declared_effect(op):
            return True
        return not is_functionalised(node) and (writes(node) or not shims.schema(op).returns)
    inside = (n for n in nested_nodes(node) if n.op == "call_function" and not is_metadata_check(n))
    return op_name(node) == "with_effects" or node.is_impure() or any(map(has_effect, inside))


def reads_storage_offset(node: Node) -> bool:
    """Whether the node fails, or gives another value, if its operand starts elsewhere in memory."""
    name = op_name(node)
    if name == "view" and is_tensor(node):
        return value_of(node).itemsize > value_of(node.args[0]).itemsize
    return name in ("view_as_complex", "as_strided", "sym_storage_offset")


def aliased_input(node: Node) -> Node | None:
    """The input whose memory the node's value may share."""
    if node.op != "call_function" or not node.all_input_nodes:
        return None
    first, op = node.all_input_nodes[0], unwrap(node.target)
    if op is operator.getitem:
        return first if aliased_input(first) is not None else None
    if not isinstance(op, OpOverload) or not is_tensor(first):
        return None
    name = operator_name(op)
    if name in ("to", "type_as") and type_of(value_of(node)) != type_of(value_of(first)):
        return None
    if name == "einsum" and len(arguments(node)["tensors"]) > 1:
        return None
    declared = any(result.alias_info is not None for result in shims.schema(op).returns)
    return first if declared or name in _UNDECLARED_ALIASES else None


def hides_an_alias(node: Node) -> bool:
    """Whether the value may be an input's memory although the operator's schema does not say so."""
    return op_name(node) in _UNDECLARED_ALIASES and aliased_input(node) is not None


def storage_owner(node: Node) -> Node:
    """The node that allocated the memory which this one's value may view."""
    while (base := aliased_input(node)) is not None:
        node = base
    return node


def views_of(node: Node) -> list[Node]:
    """The node, and every later one that may share its memory."""
    found = [node]
    for base in found:
        found += [user for user in base.users if aliased_input(user) is base]
    return found
