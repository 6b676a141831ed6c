"""Compare a captured program with the model as its user calls it, on the example inputs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.capture.state import Irreversible, is_plain, undone_afterwards
from fxsurgery.errors import first_line
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.interpreter import Interpreter
from fxsurgery.ir.paths import leaves_with_path
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree

# In multiply-adds: about a second's work. Writing an element costs as much as several.
_MOST_WORK_ON_THE_CPU, _MOST_WORK_ON_A_GPU, _WORK_PER_ELEMENT = 2e10, 1e13, 20
_MATMULS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "_grouped_mm", "_scaled_mm")
# Outside a trace these run as plain Python. The others, such as `cond`, would compile.
_PLAIN_PYTHON = {"wrap_with_autocast", "wrap_with_set_grad_enabled"}
# Relative errors that another kernel for the same mathematics can cause, over a deep model.
_TOLERANCE_OF_FLOAT32, _TOLERANCE_OF_NARROWER = 0.01, 0.15
_NOISE = 1e-6
_FILL = 1e4


def disagreement(
    program: Program, model: Callable[..., Any], inputs: Inputs, *, at_any_cost: bool = False
) -> str | None:
    """How the two differ. None if they agree, or if running them would cost or change too much.

    ``inputs`` are the model's to spoil.
    """
    if not _can_run_unnoticed(program):
        return None
    most = _MOST_WORK_ON_THE_CPU if program.device.type == "cpu" else _MOST_WORK_ON_A_GPU
    if not at_any_cost and sum(map(_work, program.names)) > most:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The model has given its own already, as it was traced.
        try:
            expected = _outcome(lambda: _as_called(model, inputs, program))
            found = _outcome(lambda: _as_captured(program))
        except (Irreversible, MemoryError, torch.OutOfMemoryError):
            return None
    return _compared(found, expected, narrow=any(map(_is_narrow, program.names)))


def between_calls(
    found: Callable[[], Any], expected: Callable[[], Any], narrow: bool
) -> str | None:
    """How the results of two runs differ, if they do."""
    return _compared(_outcome(found), _outcome(expected), narrow)


def _compared(found: Any, expected: Any, narrow: bool) -> str | None:
    if isinstance(expected, Exception) and isinstance(found, Exception):
        return None  # They agree. The examples may stand for their shapes alone.
    for side, outcome in (("model", expected), ("program", found)):
        if isinstance(outcome, Exception):
            return f"only the {side} raises {first_line(outcome)}"
    differences = (
        f"output{path} {difference}"
        for path, value in found.items()
        if path in expected and (difference := _difference(value, expected[path], narrow))
    )
    return next(differences, None)


def _can_run_unnoticed(program: Program) -> bool:
    given = pytree.tree_leaves((list(program.weights.values()), program.example_inputs))
    if not all(is_plain(each) for each in given if isinstance(each, Tensor)):
        return False
    operators = set(map(nodes.operator_of, program.names))
    nesting = {op.name() for op in operators if isinstance(op, shims.HigherOrderOperator)}
    if not nesting <= _PLAIN_PYTHON or any(map(nodes.reaches_outside, operators)):
        return False
    return not any(map(nodes.is_used_draw, program.names))


def _elements(value: Any) -> int:
    sizes = map(shims.example_size, value.shape) if isinstance(value, Tensor) else ()
    return math.prod(size or 1 for size in sizes)


def _work(node: Node) -> float:
    if node.op != "call_function" or nodes.aliased_input(node) is not None:
        return 0
    name, terms = nodes.op_name(node), 0
    operands = [nodes.value_of(each) for each in nodes.operands(node.args, {})]
    if name in _MATMULS:
        terms = shims.example_size(operands["add" in name].shape[-1])
    elif name.startswith("conv"):
        terms = _elements(operands[1]) // operands[1].shape[0]
    elif name == "scaled_dot_product_attention":
        terms = 2 * (shims.example_size(operands[1].shape[-2]) or 1)
    written = sum(map(_elements, pytree.tree_leaves(nodes.value_of(node))))
    return written * (_WORK_PER_ELEMENT + (terms or 0))


def _is_narrow(node: Node) -> bool:
    value = nodes.value_of(node)
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4


def _outcome(run: Callable[[], Any]) -> Any:
    """Each tensor among the results by its path, or the error."""
    try:
        results = run()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return error
    if type(results) is tuple:  # The program lacks a cache, and what follows it moves up.
        results = tuple(each for each in results if "Cache" not in type(each).__name__)
    leaves = leaves_with_path(results)
    return {
        pytree.keystr(path): leaf.detach()
        for path, leaf in leaves
        if isinstance(leaf, Tensor) and is_plain(leaf)
    }


def _as_called(model: Callable[..., Any], inputs: Inputs, program: Program) -> Any:
    def not_kept(_: None) -> NoReturn:
        raise Irreversible

    # With gradients off a model may take another path, so they stay on and nothing is saved.
    keeping_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, not_kept)
    # Not so beside state, which a write would tie into autograd's graph for good.
    gradients = torch.is_grad_enabled() and not program.state
    with (
        undone_afterwards(model, program.device),
        keeping_nothing,
        torch.set_grad_enabled(gradients),
    ):
        results = model(*inputs[0], **inputs[1])
        # A result may be state, which is about to be put back.
        return pytree.tree_map_only(Tensor, lambda result: result.detach().clone(), results)


class _Zeroing(Interpreter):
    def call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super().call(node, args, kwargs)
        return result.zero_() if nodes.is_aten(node) and "empty" in nodes.op_name(node) else result


def _as_captured(program: Program) -> Any:
    with torch.no_grad(), shims.without_autocast():
        results = _Zeroing().run(program.graph_module, program.flat_inputs())
    own = [each for index, each in enumerate(results) if index not in program.written]
    return pytree.tree_unflatten(own, program.calling.out_spec)


def _difference(found: Tensor, expected: Tensor, narrow: bool) -> str | None:
    if nodes.type_of(found) != nodes.type_of(expected):
        return f"is {nodes.describe(found)}, and the model's is {nodes.describe(expected)}"
    tolerance = _TOLERANCE_OF_NARROWER if narrow else _TOLERANCE_OF_FLOAT32
    if not (found.is_floating_point() or found.is_complex()):
        # After narrow floats, one rounding can move any argmax.
        share = 0.0 if narrow else float((found != expected).float().mean())
        return f"differs in {share:.0%} of its elements" if share > tolerance else None
    wide = torch.complex128 if found.is_complex() else torch.float64
    found, expected = found.to(wide), expected.to(wide)
    same = (found == expected) | (found.isnan() & expected.isnan())
    if bool(same.all()):
        return None
    judged = ~same | (expected.abs() < _FILL)  # A mask's fill would hide any error beside it.
    error, size = (float(each[judged].norm()) for each in (found - expected, expected))
    if not math.isfinite(error):
        return "has NaN or infinity in other places"
    if error <= tolerance * size + _NOISE * math.sqrt(found.numel()):
        return None
    return f"differs by {error / size:.0%}" if size else "is not zero, as the model's is"
