"""Import generated source. Triton and CuTeDSL both read a function's text back from its module."""

from __future__ import annotations

import functools
import hashlib
import linecache
import sys
from collections.abc import Mapping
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


def load_with(
    source: str, template: str, options: str, counts: Mapping[str, int], **fixed: object
) -> ModuleType:
    """``source``, and a kernel around it whose ``template`` is filled with ``fixed``.

    A key of ``counts`` becomes that many parameters, each with its comma, so that they also spell a
    tuple. The compile-time parameters are ``{declared}``, and passed on as ``{options}``.
    """
    lists = {key: "".join(f"{key}{i}, " for i in range(count)) for key, count in counts.items()}
    lists["options"] = ", ".join(options.split())
    lists["declared"] = ", ".join(f"{name}: tl.constexpr" for name in options.split())
    return load(source + template.format(**lists, **fixed))
