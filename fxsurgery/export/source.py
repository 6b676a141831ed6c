"""A program as a Python module to read and edit, with its weights in a safetensors file."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind

from fxsurgery.errors import ExportError
from fxsurgery.export import portable
from fxsurgery.export.preparing import children, require_plain_weights, with_plain_outputs
from fxsurgery.ir import guards, nodes
from fxsurgery.ir.calling import skeleton
from fxsurgery.ir.printer import Code, Printer, comment, is_name
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree

# It opens the docstring of the source, and the metadata that opens a safetensors header.
_MARK = "A model written out by fxsurgery."
_MODULE = '''\
"""{mark} ``Model()`` loads the .safetensors file of the same name."""

{about}

{imports}

aten = torch.ops.aten

# Weights that are another's tensor, and those whose layout safetensors does not keep.
TIED = {tied}
STRIDES = {strides}


class Model(torch.nn.Module):
    def __init__(self, path=Path(__file__).with_suffix(".safetensors"), device={device!r}):
        super().__init__()
        weights = load_file(path, device=str(device))
        for key, strides in STRIDES.items():
            stored = weights[key]
            weights[key] = stored.new_empty_strided(stored.shape, strides).copy_(stored)
        weights.update({{key: weights[other] for key, other in TIED.items()}})
        for key, weight in weights.items():
            owner, (*parents, name) = self, key.split(".")
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, torch.nn.Module())
                owner = getattr(owner, parent)
            owner.register_buffer(name, weight)
        self.eval()

    def forward({parameters}):
        return {self}._compute({arguments})

    def _compute({inputs}):
        w = dict(self.named_buffers(remove_duplicate=False))
{body}


def expect(name, value, wanted):
    """Refuse an input that the code is not valid for. None stands for a dynamic size."""
    if isinstance(value, torch.Tensor) and isinstance(wanted, tuple):
        value = (value.dtype, *value.shape)
        fits = len(value) == len(wanted) and all(b in (a, None) for a, b in zip(value, wanted))
    else:
        fits = repr(value) == repr(wanted)
    if not fits:
        raise ValueError(f"{{name}} must be {{wanted}}, not {{value}}")
'''


def require_replaceable(path: Path, weights_path: Path) -> None:
    """``model.py`` and ``model.safetensors`` are also the usual names of a model's own files."""
    for file in filter(Path.is_file, (path, weights_path)):
        with file.open("rb") as opened:
            start = opened.read(100)
        if _MARK.encode() not in start:
            raise ExportError(
                f"{file} exists, and fxsurgery did not write it. "
                f"Choose another name than {path.name}, or move that file away."
            )


def write(program: Program, path: Path, weights_path: Path) -> None:
    from safetensors.torch import save_file

    require_plain_weights(program, "A safetensors file")
    keys = {name: str(program.input_specs[name].target) for name in program.weights}
    first_key: dict[int, str] = {}
    stored, tied, strides, storages = {}, {}, {}, set()
    for name, weight in program.weights.items():
        key = keys[name]
        if first_key.setdefault(id(weight), key) != key:
            tied[key] = first_key[id(weight)]
            continue
        if not weight.is_contiguous():
            strides[key] = torch.empty_like(weight, device="meta").stride()
        dense = weight.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory.
        stored[key] = dense.clone() if dense.untyped_storage().data_ptr() in storages else dense
        storages.add(dense.untyped_storage().data_ptr())
    path.write_text(_text(with_plain_outputs(program), keys, tied, strides), encoding="utf-8")
    save_file(stored, weights_path, {"origin": _MARK})
    weights_path.chmod(path.stat().st_mode)  # safetensors would leave it to its owner alone.


def _text(
    program: Program, keys: dict[str, str], tied: dict[str, str], strides: dict[str, Any]
) -> str:
    printer = Printer(program.device)
    for name, key in keys.items():
        printer.bind(program.nodes[name], f"w[{key!r}]")
    inputs = [printer.declare(node) for node in program.user_inputs]
    body = [*_preamble(program, printer), *_size_checks(program, printer, inputs)]
    body += printer.statements(program.graph)
    body += ["", *_epilogue(program, printer)]
    own = "self"
    while own in program.calling.names:
        own += "_"
    parameters, arguments = _signature(program, printer)
    return _MODULE.format(
        mark=_MARK,
        about=comment(program.name),
        imports="\n".join(_imports(program, printer)),
        tied=_table(tied),
        strides=_table(strides),
        device=str(program.device),
        self=own,
        parameters=", ".join([own, *parameters]),
        arguments=", ".join(arguments),
        inputs=", ".join(["self", *inputs]),
        body=textwrap.indent("\n".join(body), " " * 8),
    )


def _imports(program: Program, printer: Printer) -> list[str]:
    lines = [f"import {module}" for module in sorted(printer.modules - {"torch"})]
    lines += ["from pathlib import Path", "", "import torch"]
    lines += ["from safetensors.torch import load_file"]
    users = portable.users_kernels(program)
    if any(op.name not in users for op in portable.custom_calls(program).values()):
        lines += ["", "import fxsurgery  # noqa: F401 (registers torch.ops.fxsurgery)"]
    others = users + portable.foreign_operators(program)
    return lines + [comment(f"Before the first call, import what defines {op}.") for op in others]


def _table(entries: dict[str, Any]) -> str:
    rows = "".join(f"    {key!r}: {value!r},\n" for key, value in entries.items())
    return f"{{\n{rows}}}" if rows else "{}"


def _signature(program: Program, printer: Printer) -> tuple[list[str], list[str]]:
    """The parameters of ``forward``, and how it reaches each flat input from them."""
    calling = program.calling
    args, kwargs = skeleton(calling.in_spec)
    given = calling.names[: calling.positional]
    positional = [name if is_name(name) else f"args_{i}" for i, name in enumerate(given)]
    named = [name for name in kwargs if is_name(name)]
    # A keyword may come by position where the model would have taken it so.
    following = calling.parameters[calling.positional :][: len(named)]
    parameters = [*positional, *(following if set(following) == set(named) else ["*", *named])]
    if len(named) < len(kwargs):
        parameters.append("**other_keywords")

    def reach(code: str, value: Any) -> list[str]:
        if isinstance(value, Tensor):
            return [code]
        return [leaf for key, item in children(value) for leaf in reach(step(code, key), item)]

    def step(code: str, key: Any) -> str:
        if isinstance(key, pytree.GetAttrKey):
            return f"{code}.{key.name}" if is_name(key.name) else f"getattr({code}, {key.name!r})"
        return f"{code}[{printer.value(key.key if hasattr(key, 'key') else key.idx)}]"

    roots = [*positional, *(k if is_name(k) else f"other_keywords[{k!r}]" for k in kwargs)]
    values = zip(roots, [*args, *kwargs.values()], strict=True)
    return parameters, [leaf for root, value in values for leaf in reach(root, value)]


def _preamble(program: Program, printer: Printer) -> list[str]:
    lines = []
    for node in program.user_inputs:
        value = wanted = nodes.value_of(node)
        if isinstance(value, Tensor):
            sizes = (size if isinstance(size, int) else None for size in nodes.shape_of(value))
            wanted = (value.dtype, *sizes)
        elif not isinstance(value, bool | int | float | str | None):
            continue
        lines.append(f"expect({node.name!r}, {printer.value(node)}, {printer.value(wanted)})")
    tensors = filter(nodes.is_tensor, [*program.user_inputs, *map(program.node, program.weights)])
    placed = next((n for n in tensors if nodes.value_of(n).device == program.device), None)
    device = repr(str(program.device)) if placed is None else f"{printer.value(placed)}.device"
    return [*lines, f"device = {device}"]


def _size_checks(program: Program, printer: Printer, inputs: list[str]) -> list[str]:
    declared = guards.of_declared(program.user_inputs, program.range_constraints)
    lines = []
    for guard in (*declared, *program.guards):
        code = printer.condition(guards.with_names(guard, inputs))
        lines += [f"if not ({code}):", f"    raise ValueError({f'The model needs {code}'!r})"]
    return lines


def _epilogue(program: Program, printer: Printer) -> list[str]:
    results: Any = program.graph.output_node().args[0]
    lines = [
        f"{printer.value(program.nodes[name])}.copy_({printer.value(results[index])})"
        for index, name in program.written.items()
    ]
    specs = zip(program.output_specs, results, strict=True)
    returned = [Code(printer.value(x)) for spec, x in specs if spec.kind == OutputKind.USER_OUTPUT]
    if len(returned) + len(lines) != len(results):
        raise ExportError(f"{program.name} returns gradients or a loss. Save a .pt2 instead.")
    outputs = pytree.tree_unflatten(returned, program.calling.out_spec)
    return [*lines, f"return {printer.value(outputs)}"]
