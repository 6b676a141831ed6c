"""What in a ``.pt2`` archive PyTorch would run as code, found without running it.

``torch.export.load`` falls back to full unpickling, evaluates sizes and guards as Python, imports
modules that containers name, and loads compiled libraries. It has no switch for any of this.
"""

from __future__ import annotations

import ast
import io
import json
import pickle
import posixpath
import re
import sys
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.Constant, ast.Call),
)
_GUARD_FUNCTION = re.compile(
    r"abs|bool|float|int|len|max|min|round|math\.\w+|torch\._?sym_\w+"
    r"|L\[.*\.(size|stride|storage_offset)"
)
_IMPORTED = re.compile(r'(?:default_factory_module|fqn)\\*": ?\\*"([^"\\:]*)')


def code_in(archive: zipfile.ZipFile) -> Iterator[str]:
    """A description of each part that is more than data."""
    names = [name for name in archive.namelist() if not is_extra(name)]
    # PyTorch's reader ignores case, so it could be shown another member than the one read here.
    members = {name.lower(): name for name in names}
    if len(members) < len(names):
        yield "two members of one name"
    for lowered, name in members.items():
        if lowered.endswith(".pt"):
            yield from _in_pickle(archive.read(name), name)
        elif "/models/" in lowered:
            yield from _in_graph(json.loads(archive.read(name)))
        elif lowered.endswith("_config.json"):
            for key, payload in json.loads(archive.read(name))["config"].items():
                stored = posixpath.join(posixpath.dirname(lowered), payload["path_name"].lower())
                if "/constants/" in lowered and not payload["path_name"].startswith("tensor_"):
                    yield f"a pickled object, {key!r}"
                elif payload["use_pickle"]:
                    yield from _in_pickle(archive.read(members[stored]), key)


def is_extra(name: str) -> bool:
    """Whether a member is one of ``extra_files``, which are read as text whatever their names."""
    return name.partition("/")[2].startswith("extra/")


def _in_pickle(data: bytes, name: str) -> Iterator[str]:
    try:
        if data:
            torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        called = re.search(r"GLOBAL ([\w.]+)", str(error))
        yield f"a pickle of {called[1] if called else 'more than tensors'} in {name!r}"


def _in_graph(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _in_graph(item)
    elif isinstance(value, dict):
        if "expr_str" in value and not _is_size(value["expr_str"]):
            yield f"Python in place of a size, {value['expr_str']!r:.80}"
        for guard in value.get("guards_code", ()):
            if not _is_guard(guard):
                yield f"Python in place of a guard, {guard!r:.80}"
        for module in _IMPORTED.findall(f"{value.get('in_spec')}{value.get('out_spec')}"):
            if module not in sys.modules:
                yield f"a container that imports {module!r}"
        yield from _in_graph(list(value.values()))


def _is_size(text: str) -> bool:
    """Whether this is like ``Mul(Integer(2), Symbol('s0', integer=True))``."""
    parts = list(ast.walk(ast.parse(text, mode="eval")))
    calls = [part for part in parts if isinstance(part, ast.Call)]
    # Any other class would evaluate a string that it is given.
    labels = [c.args[0] for c in calls if c.args and ast.unparse(c.func) in ("Symbol", "Float")]
    for part in parts:
        if isinstance(part, ast.Constant) and not isinstance(part.value, int | float | None):
            if part not in labels or not re.fullmatch(r"[\w.+-]+", str(part.value)):
                return False
        elif not isinstance(part, (*_ARITHMETIC, ast.Name, ast.keyword)):
            return False
    return all(_is_size_function(ast.unparse(call.func)) for call in calls)


def _is_size_function(name: str) -> bool:
    import sympy
    from torch.utils._sympy import functions

    found = getattr(functions, name, None) or getattr(sympy, name, None)
    return name == "ExprCondPair" or (isinstance(found, type) and issubclass(found, sympy.Basic))


def _is_guard(text: str) -> bool:
    """Whether this is like ``L['x'].size()[0] % 2 == 0``. It is also pasted between quotes."""
    parts = list(ast.walk(ast.parse(text, mode="eval")))
    allowed = (*_ARITHMETIC, ast.Name, ast.Attribute, ast.Subscript)
    called = (ast.unparse(part.func) for part in parts if isinstance(part, ast.Call))
    return (
        not re.search(r'["\\#]|__', text)
        and all(isinstance(part, allowed) for part in parts)
        and all(map(_GUARD_FUNCTION.fullmatch, called))
    )
