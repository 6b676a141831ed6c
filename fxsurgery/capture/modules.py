"""Turn whatever the user has into a program."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import os
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule

from fxsurgery.capture import dtensors, lifting, literals
from fxsurgery.capture.agreement import disagreement
from fxsurgery.capture.decoders import drop_caches
from fxsurgery.capture.state import attributes_restored, through_buffers
from fxsurgery.errors import CaptureError, SurgeryWarning, first_line
from fxsurgery.ir import dim_names, edge, functional, graphs, guards, nodes, shims
from fxsurgery.ir.calling import Calling, Inputs, as_inputs
from fxsurgery.ir.dialect import ATEN
from fxsurgery.ir.lock import interruption_point, tracing_lock
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.progress import progress

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_LIBRARY_FOLDERS = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_WITHOUT_CACHE = (
    "It was captured with use_cache=False, and a decoder then reads a jump in position_ids as the "
    "start of another sequence. Pass an attention_mask too, or use_cache=False if that is meant."
)
_ON_ANOTHER_PATH = (
    "Tracing fixes Python's own state and random numbers, and takes the branches for "
    "torch.compiler.is_compiling(). Keep state in buffers, and make both branches agree."
)


@tracing_lock()
def capture(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Program:
    """Capture a module, function, graph, or an exported or edge program."""
    inputs = None if args is None and kwargs is None else as_inputs(args, kwargs)
    if isinstance(model, Program | ExportedProgram) or edge.is_manager(model):
        return opened_with(_open(model), inputs, dynamic_shapes)
    if not callable(model) or isinstance(model, type):
        raise CaptureError(
            f"Cannot capture {model!r:.80}. Pass an nn.Module instance, a function, a "
            "GraphModule, an ExportedProgram, an EdgeProgramManager or the path of a .pt2 file."
        )
    if lifting.is_flat(model):
        lifted = None if dynamic_shapes is not None else lifting.lift(model)
        if lifted is not None:
            return _with_examples(lifted, inputs)
        inputs = inputs or (lifting.example_inputs(model), {})
    return _export(model, inputs or ((), {}), dynamic_shapes)


def _open(model: Any) -> Program:
    if isinstance(model, Program):
        return model
    if isinstance(model, ExportedProgram):
        return from_exported(model)
    if len(model.methods) != 1:
        raise CaptureError(
            f"The edge program has several methods ({', '.join(sorted(model.methods))}). "
            "Pass one of them: manager.exported_program(name)."
        )
    (method,) = model.methods
    return from_exported(model.exported_program(method), edge_config=model.compile_config)


def opened_with(program: Program, inputs: Inputs | None, dynamic_shapes: Any) -> Program:
    """A program that was exported before, with new example inputs if there are any."""
    if dynamic_shapes is not None:
        raise CaptureError(
            "dynamic_shapes cannot change a program that is already exported. "
            "Pass the model itself, or export it again with them."
        )
    return _with_examples(program, inputs)


@tracing_lock()
def from_exported(
    exported: ExportedProgram, *, name: str | None = None, edge_config: Any = None
) -> Program:
    """A functional program that shares the weights of ``exported`` and nothing else."""
    root = exported.module_call_graph[0].signature
    assert root is not None
    calling = Calling.of(root.in_spec, root.out_spec, root.forward_arg_names or ())
    assumed = guards.of_exported(exported, calling)  # A retrace forgets those of a loaded file.
    graph_module = graphs.copy_graph_module(exported.graph_module)
    if not functional.remove_private_writes(graph_module):
        exported = _functionalised(exported)
        graph_module = graphs.copy_graph_module(exported.graph_module)
    functional.inline_no_grad_blocks(graph_module)
    dim_names.restore(graph_module)

    stored = {**exported.constants, **exported.state_dict}
    names = [node.name for node in graphs.placeholders(graph_module.graph)]
    specs = dict(zip(names, exported.graph_signature.input_specs, strict=True))
    if any(spec.kind == InputKind.TOKEN for spec in specs.values()):
        raise CaptureError(
            "The program has ordered side effects, such as printing, which a rewrite could not "
            "keep in order. Remove those calls from the model and capture it again."
        )
    is_edge = edge_config is not None or edge.holds_edge_ops(graph_module)
    program = Program(
        name=name or _class_name(graph_module),
        graph_module=graph_module,
        input_specs=specs,
        output_specs=tuple(exported.graph_signature.output_specs),
        weights={key: stored[spec.target] for key, spec in specs.items() if spec.target},
        calling=calling,
        range_constraints=exported.range_constraints,
        dialect=edge.dialect(edge_config) if is_edge else ATEN,
        verifiers=tuple(exported.verifiers),
        guards=assumed,
    )
    functional.copy_overwritten_results(program.graph, program.written, program.dialect)
    # Running the model afterwards must not change the state that the program starts from.
    weights = {**program.private_weights(), **program.constants}
    examples = exported.example_inputs and separate_copies(exported.example_inputs)
    return dataclasses.replace(program, weights=weights, example_inputs=examples)


def _functionalised(exported: ExportedProgram) -> ExportedProgram:
    def writes() -> list[Any]:
        return [n.target for n in graphs.all_nodes(exported.graph_module) if nodes.writes(n)]

    def decomposed(operators: Collection[Any]) -> ExportedProgram:
        table: Any = torch.export.default_decompositions() if operators else {}
        try:
            return exported.run_decompositions({op: table[op] for op in operators if op in table})
        except Exception as error:
            raise CaptureError(
                f"The model writes in place or uses vmap, and PyTorch cannot make that functional "
                f"({first_line(error)}). Register each tensor that lasts between calls as a "
                "buffer, under one name, with memory of its own."
            ) from error

    revealed = graphs.copy_graph_module(exported.graph_module, lazy=False)
    functional.keep_values_before_assignments(revealed.graph)
    hiding = functional.reveal_written_aliases(revealed)
    exported = copy.copy(exported)
    shims.set_graph_module(exported, revealed)
    exported = decomposed(hiding)
    # A norm whose schema hides that it updates its statistics is seen through only in pieces.
    if hidden := writes():
        exported = decomposed(hidden)
    if hidden := writes():
        raise CaptureError(
            f"{nodes.operator_name(hidden[0])} writes in place, and PyTorch cannot make that "
            "functional. Call model.eval() first, or spell the update out in the model."
        )
    return exported


def _class_name(graph_module: GraphModule) -> str:
    for node in graph_module.graph.nodes:
        for path, kind in (node.meta.get("nn_module_stack") or {}).values():
            if not path:
                return str(getattr(kind, "__name__", kind)).rpartition(".")[2]
    return "program"


def _with_examples(program: Program, inputs: Inputs | None) -> Program:
    if inputs is None:
        return program
    given = program.calling.flatten(*inputs)
    program.check_inputs(given)
    examples = pytree.tree_unflatten(separate_copies(given), program.calling.in_spec)
    return dataclasses.replace(program, example_inputs=examples)


def separate_copies(inputs: Any) -> Any:
    """Export would read one tensor given twice as one input; and the caller may reuse theirs."""

    def separate(tensor: torch.Tensor) -> torch.Tensor:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        copied = lifting.copy_with_layout(tensor) if plain else tensor.detach().clone()
        return copied.detach().requires_grad_(tensor.requires_grad)

    return pytree.tree_map_only(torch.Tensor, separate, inputs)


def _export(model: Callable[..., Any], inputs: Inputs, dynamic_shapes: Any) -> Program:
    name = getattr(model, "__name__", type(model).__name__)
    module = model if isinstance(model, nn.Module) else _as_module(model)
    if module.training and not isinstance(module, GraphModule):
        warnings.warn(
            f"{name} is in training mode, so dropout and batch statistics are captured as they "
            "behave in training. Call model.eval() first unless that is what you want.",
            SurgeryWarning,
            stacklevel=6,
        )
    signature = inspect.signature(module.forward)
    try:
        given = signature.bind(*inputs[0], **inputs[1]).arguments
    except TypeError as error:
        raise CaptureError(
            f"The example inputs do not fit {name}: {error}. "
            "Pass them as Surgery(model, (x, ...), kwargs={...})."
        ) from error
    fixed = {
        key: parameter.default
        for key, parameter in signature.parameters.items()
        if key not in given and parameter.default is not parameter.empty
    }
    if drops_cache := _is_hugging_face_decoder(module, fixed):
        module, fixed["use_cache"] = _wrapped(module, _without_cache), False
    if decorator := through_buffers(module):
        module = _wrapped(module, decorator)
    # Export would note the dtypes of an autocast block around it, and not the block itself.
    ambient = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    for device in ambient:
        module = _wrapped(module, torch.autocast(device, torch.get_autocast_dtype(device)))

    with progress(f"Capturing {name}", sum(1 for _ in module.modules())) as advance:

        def module_done(*_: Any) -> None:
            # Dynamo traces the branches of cond. The hook also hears other threads' modules.
            if not torch.compiler.is_dynamo_compiling() and threading.get_ident() == thread:
                interruption_point()
                advance()

        thread = threading.get_ident()
        hook = nn.modules.module.register_module_forward_hook(module_done)
        try:
            try:
                exported = _traced(model, module, inputs, dynamic_shapes)
            except RuntimeError as error:
                if not re.search(r"Cache'> in output", str(error)):
                    raise
                # A decoder inside a wrapper. The hooks go on the model's modules, and come off.
                with attributes_restored(module):
                    drops_cache = drop_caches(module, of_root=False)
                    if not drops_cache:
                        raise
                    exported = _traced(model, module, inputs, dynamic_shapes)
                fixed["use_cache"] = False
        except CaptureError:
            raise
        except Exception as error:
            raise CaptureError(_export_failure(model, name, error, inputs)) from error
        finally:
            hook.remove()
        program = from_exported(exported, name=name)
    parameters = tuple(key for key, p in signature.parameters.items() if p.kind in _POSITIONAL)
    calling = dataclasses.replace(program.calling, parameters=parameters, fixed=fixed)
    # Without a cache, Hugging Face takes a jump in the positions for the start of another text.
    suspect = drops_cache and "position_ids" in given
    if difference := disagreement(program, model, separate_copies(inputs), at_any_cost=suspect):
        advice = _WITHOUT_CACHE if drops_cache else _ON_ANOTHER_PATH
        warnings.warn(
            f"The captured program is not {name} as you call it: on the example inputs, "
            f"{difference}. {advice}",
            SurgeryWarning,
            stacklevel=6,
        )
    assumed = guards.without_gaps(program.guards, exported)
    return dataclasses.replace(program, calling=calling, guards=assumed)


def _traced(model: Any, module: nn.Module, inputs: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    args, kwargs = separate_copies(inputs)
    with literals.kept_on_meta(module, inputs):
        if dtensors.holds_dtensors(module):
            return dtensors.export_local(module, (args, kwargs), dynamic_shapes)
        # Export restores only what it sees, and would leave fake tensors in the rest.
        with attributes_restored(model), shims.without_autocast(), shims.without_partial_graph():
            before = _attributes_of_owner(model)
            exported = torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
            _warn_of_assigned(before, _attributes_of_owner(model))
    return exported


def _attributes_of_owner(method: Callable[..., Any]) -> dict[str, Any]:
    owner, usual = getattr(method, "__self__", None), vars(nn.Module())
    held = vars(owner) if isinstance(owner, nn.Module) else {}
    return {name: value for name, value in held.items() if name not in usual}


def _warn_of_assigned(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """As export does for a module. For a method it watches a stand-in, and not the owner."""
    for name, value in after.items():
        if before.get(name) is not value and any(map(torch.is_tensor, pytree.tree_leaves(value))):
            warnings.warn(
                f"The tensor attribute self.{name} was assigned during export, and the program "
                "will not assign it. Register it as a buffer, and write it with copy_.",
                SurgeryWarning,
                stacklevel=8,
            )


def _as_module(function: Callable[..., Any]) -> nn.Module:
    owner = getattr(function, "__self__", None)
    module = copy.copy(owner) if isinstance(owner, nn.Module) else nn.Module().eval()

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    if inspect.isbuiltin(function):
        del forward.__wrapped__  # Functions such as torch.sin have no signature to pass on.
    module.forward = forward
    return module


def _is_hugging_face_decoder(module: nn.Module, unset: Mapping[str, Any]) -> bool:
    return hasattr(module, "config") and "use_cache" in unset


def _wrapped(module: nn.Module, decorator: Callable[[Any], Any]) -> nn.Module:
    """A stand-in with another ``forward``. The module itself stays as it is."""
    stand_in = copy.copy(module)
    stand_in.forward = decorator(stand_in.forward)
    return stand_in


def _without_cache(original: Callable[..., Any]) -> Callable[..., Any]:
    """So that callers need not ask for that each time."""

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs, use_cache=False)

    return forward


def _export_failure(model: Any, name: str, error: Exception, inputs: Inputs) -> str:
    text = str(error)
    if not any(inputs):
        advice = "It was given no example inputs: pass them as Surgery(model, (x, ...))."
    elif "data-dependent" in text:
        advice = "Python cannot branch on a tensor's values: use torch.cond or torch.where."
    elif "satisfy the generated guard" in text and "Suggested fixes" not in text:
        advice = (
            "It cannot prove the condition below for the whole range. Declare that size as "
            "Dim.DYNAMIC(min=..., max=...), and each call is checked for it instead."
        )
    elif "dynamic_shapes" in text or "Constraints violated" in text:
        advice = "Correct dynamic_shapes as torch suggests; an example size must be 2 or more."
    elif "convert all Tensors to FakeTensors" in text and "device='meta'" in text:
        advice = (
            "On the meta device, a branch or a loop's body cannot make a tensor of numbers or "
            "index by a list. Make that tensor before it, and pass it as an operand."
        )
    elif "Cache" in text:
        advice = "A key-value cache cannot be an output: call the model with use_cache=False."
    else:
        advice = "Check that the model runs on these inputs, or capture a submodule of it."
    details = [line for line in text.splitlines()[1:] if line.startswith("  - ")]
    if isinstance(model, nn.Module) and any(model.children()) and any(inputs):
        advice += " With parts='auto', the submodules that do export are captured."
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.line and not f.filename.startswith(_LIBRARY_FOLDERS)]
    if own := [frame for frame in own if frame.name not in ("__exit__", "inner")]:
        details.append(f"  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}")
    return "\n".join(
        [f"torch.export could not trace {name} ({first_line(error)}). {advice}", *details]
    )
