"""Import generated source. Triton and CuTeDSL both read a function's text back from its module."""

from __future__ import annotations

import functools
import hashlib
import linecache
import sys
from types import ModuleType


@functools.cache
def load(source: str) -> ModuleType:
    """The module that ``source`` defines. It is held in memory, so no cached file can go stale."""
    name = f"fxsurgery_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = sys.modules[name] = ModuleType(name)
    path = module.__file__ = f"{name}.py"
    # With no modification time, linecache keeps the entry and never looks for the file.
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    return module


def numbered(prefix: str, count: int) -> str:
    """Parameter names, each with its comma, so that they also spell a tuple of any length."""
    return "".join(f"{prefix}{index}, " for index in range(count))


def constants(names: str) -> dict[str, str]:
    """For a template: compile-time parameters as ``declared``, and as passed: ``options``."""
    declared = (f"{name}: tl.constexpr" for name in names.split())
    return {"options": ", ".join(names.split()), "declared": ", ".join(declared)}
