"""Facts about one node, the same whether it is in ATen, edge or functionalised form."""

from __future__ import annotations

import functools
import operator
import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from fxsurgery.ir import shims
from fxsurgery.ir.shims import SYMBOLIC, HigherOrderOperator, OpOverload, expression

_FUNCTIONALISING = ("auto_functionalized", "auto_functionalized_v2")
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n[ \t]*(.*)')
# These may return their input although their schemas do not say so.
_UNDECLARED_ALIASES = frozenset(
    {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "type_as"}
    | {"_unsafe_view", "einsum", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors"}
    | {"unsafe_split", "unsafe_chunk", "meshgrid", "sum_to_size"}
)
# While they learn, these update their running statistics, and their schemas do not say so.
_UNDECLARED_WRITERS = ("batch_norm", "native_batch_norm", "instance_norm")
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


def arguments(node: Node) -> dict[str, Any]:
    """The call's arguments by their schema names, defaults filled in."""
    op = operator_of(node)
    if not isinstance(op, OpOverload):
        return {**{f"arg{i}": arg for i, arg in enumerate(node.args)}, **node.kwargs}
    named = dict(_defaults(op))
    if not is_functionalised(node):
        named.update(zip(_defaults(op), node.args, strict=False))
        return {**named, **node.kwargs}
    named.update(node.kwargs)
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
    places = dict(zip(long, ordered, strict=True))
    return tuple(places.get(axis, axis) for axis in range(len(sizes)))


def type_of(value: Any) -> Any:
    """Everything about a value that a replacement must keep, hashable."""
    if isinstance(value, torch.Tensor):
        return shape_of(value), value.dtype, value.device
    if isinstance(value, tuple | list):
        return tuple(map(type_of, value))
    return expression(value)


def describe(value: Any) -> str:
    """``bf16[2, length, 64]`` for a tensor, and the like for other values."""
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        dtype = re.sub("^" + "|^".join(_SHORT_DTYPES), lambda m: _SHORT_DTYPES[m[0]], dtype)
        return f"{dtype}[{', '.join(map(shims.size_text, value.shape))}]"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))})"
    return shims.size_text(value) if isinstance(value, SYMBOLIC) else repr(value)


def module_stack(node: Node) -> list[tuple[str, str]]:
    """``(path, class name)`` of each module around the node, outermost first, root left out."""
    entries = (node.meta.get("nn_module_stack") or {}).values()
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
    ]
    frames = [frame for frame in frames if os.path.dirname(frame.file) != os.path.dirname(__file__)]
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


def is_random(node: Node) -> bool:
    op = operator_of(node)
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named: Mapping[str, Any] = arguments(node)
    if named.get("train") is False or named.get("training") is False:
        return False
    rate = named.get("dropout_p", named.get("p") if "dropout" in op_name(node) else None)
    return rate != 0


def has_effect(node: Node) -> bool:
    """Whether the node must stay although nothing reads its value."""
    if node.op != "call_function":
        return node.op != "get_attr"
    op = unwrap(node.target)
    if isinstance(op, OpOverload):
        return writes(node) or not shims.schema(op).returns
    return op_name(node) == "with_effects" or (node.is_impure() and not is_functionalised(node))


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
