"""A digest of all that decides what a pass does, for compilers that cache their results."""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import itertools
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fxsurgery.ir import nodes
from fxsurgery.ir.shims import HigherOrderOperator, OpOverload, OpOverloadPacket
from fxsurgery.rewrite.passes import Pass
from fxsurgery.rewrite.patterns.pattern import Pattern

_PLAIN = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, enum.Enum),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout),
    *(OpOverload, OpOverloadPacket, HigherOrderOperator),
)
# Their code is covered by torch's own cache key, by our sources' digest, or by Python's version.
_COVERED = frozenset({"torch", "fxsurgery", "builtins", *sys.stdlib_module_names}) - {"__main__"}
_HOLDERS = (Collection, torch.Tensor)  # `table.get` reads the table.
_MOST_OBJECTS = 20_000


class _Opaque(Exception):
    """The rules read something whose state cannot be seen."""


def fingerprint(action: Pass) -> str | None:
    """Changes with the rules' code and options and with whatever they read; None if unknowable."""
    digest = hashlib.sha256(_own_sources())
    try:
        for part in _Walk().all_parts((action.name, dict(action.options), action.stages)):
            digest.update(f"{len(part)}:{part}".encode())
    except (_Opaque, RecursionError):
        return None
    return digest.hexdigest()


@functools.cache
def _own_sources() -> bytes:
    package = Path(__file__).parents[1]
    # In a checkout the kernels lie behind a link, which rglob does not follow.
    files = sorted({*package.rglob("*.py"), *(package / "kernels").rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _is_covered(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _COVERED


def _is_users(function: types.FunctionType) -> bool:
    return not _is_covered(function.__globals__.get("__name__"))


def _codes(code: types.CodeType) -> list[types.CodeType]:
    """Some code, and that of the functions which it defines."""
    inner = (_codes(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return [code, *itertools.chain.from_iterable(inner)]


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}
        self._words: set[str] = set()
        self._modules: list[types.ModuleType] = []

    def all_parts(self, value: Any) -> Iterator[str]:
        yield from self.parts(value)
        # A module can be handed to any function, so whatever any of the code names counts as read.
        done: set[tuple[int, str]] = set()
        while pending := [
            (index, word)
            for index, module in enumerate(self._modules)
            for word in sorted(self._words & vars(module).keys())
            if (index, word) not in done
        ]:
            done.update(pending)
            yield from self.parts(tuple((w, vars(self._modules[i])[w]) for i, w in pending))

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
            if isinstance(value, types.FunctionType) and _is_users(value):
                self._note_words(value.__code__)
            elif isinstance(value, types.ModuleType) and not _is_covered(value.__name__):
                self._modules.append(value)
            yield type(value).__qualname__
            yield from self.parts(_contents(value))

    def _note_words(self, code: types.CodeType) -> None:
        for each in _codes(code):
            # `getattr` makes a name of a string.
            self._words.update(each.co_names, (c for c in each.co_consts if isinstance(c, str)))
            imports = (i.argval for i in dis.get_instructions(each) if i.opname == "IMPORT_NAME")
            if not all(map(_is_covered, imports)):
                raise _Opaque  # The module may not even be loaded yet.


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
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.BuiltinFunctionType):
        return value.__qualname__, value.__self__ if isinstance(value.__self__, _HOLDERS) else None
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
    if not _is_users(function):
        return given, function.__code__
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    read = tuple((n, function.__globals__[n]) for n in sorted(names & function.__globals__.keys()))
    # An annotation decides whether a pattern's parameter captures a literal.
    return given, function.__code__, repr(function.__annotations__), read
