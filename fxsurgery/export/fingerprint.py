"""A digest of all that decides what a pass does, for compilers that cache their results."""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fxsurgery.ir import nodes
from fxsurgery.ir.shims import HigherOrderOperator, OpOverload, OpOverloadPacket
from fxsurgery.rewrite.passes import Pass
from fxsurgery.rewrite.pattern import Pattern

_PLAIN = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, enum.Enum),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout),
    *(OpOverload, OpOverloadPacket, HigherOrderOperator),
)
# Their code is covered by torch's own cache key, by our sources' digest, or by Python's version.
_COVERED = frozenset({"torch", "fxsurgery", "builtins", *sys.stdlib_module_names}) - {"__main__"}
_MOST_OBJECTS = 20_000


class _Opaque(Exception):
    """The rules read something whose state cannot be seen."""


def fingerprint(action: Pass) -> str | None:
    """Changes with the rules' code and options and with whatever they read; None if unknowable."""
    digest = hashlib.sha256(_own_sources())
    try:
        for part in _Walk().parts((action.name, dict(action.options), action.rules)):
            digest.update(f"{len(part)}:{part}".encode())
    except (_Opaque, RecursionError):
        return None
    return digest.hexdigest()


@functools.cache
def _own_sources() -> bytes:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _is_covered(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _COVERED


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return sorted(set(code.co_names).union(*inner))


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}

    def parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, _PLAIN) or nodes.is_edge_op(value):
            yield repr(value)
        elif isinstance(value, tuple):
            yield f"tuple of {len(value)}"
            for item in value:
                yield from self.parts(item)
        elif id(value) in self._seen:
            yield f"again {self._seen[id(value)][0]}"
        elif len(self._seen) > _MOST_OBJECTS:
            raise _Opaque
        else:
            self._seen[id(value)] = (len(self._seen), value)
            yield type(value).__qualname__
            yield from self.parts(_contents(value))


def _contents(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=repr))
    if isinstance(value, Mapping):
        return tuple(value.items())
    if isinstance(value, torch.Tensor):
        if value.is_meta or type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise _Opaque
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return tuple(value.shape), value.dtype, hashlib.sha256(data.data).digest()
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, types.FunctionType):
        return _function(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget
    if isinstance(value, types.ModuleType | types.BuiltinFunctionType):
        return value.__name__
    if isinstance(value, type):
        if _is_covered(value.__module__):
            return value.__module__, value.__qualname__
        members = vars(value).items()
        return value.__bases__, {k: v for k, v in members if callable(v) or k[:2] != "__"}
    if isinstance(value, Pattern):
        return value.function  # The rest is what it has remembered.
    if hasattr(value, "_opoverload") or hasattr(value, "overload"):
        return getattr(value, "_opoverload", None) or value.overload
    if not hasattr(value, "__dict__"):
        raise _Opaque
    return type(value), tuple(vars(value).items())


def _function(function: types.FunctionType) -> Any:
    try:
        closed = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError as unset:
        raise _Opaque from unset
    given = (function.__qualname__, closed, function.__defaults__, function.__kwdefaults__)
    if _is_covered(function.__globals__.get("__name__")):
        return given, function.__code__
    names = _names(function.__code__)
    read = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    modules = set()
    for _, value in [*read, *(("", held) for held in closed)]:
        pending = [value]
        for module in pending:  # `settings.eps` reads a user's module.
            if isinstance(module, types.ModuleType) and not _is_covered(module.__name__):
                found = [(name, vars(module)[name]) for name in names if name in vars(module)]
                if module not in modules:
                    modules.add(module)
                    read += found
                    pending += (attribute for _, attribute in found)
    # An annotation decides whether a pattern's parameter captures a literal.
    return given, function.__code__, repr(function.__annotations__), tuple(read)
