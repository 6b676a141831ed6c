"""Compile the CuTeDSL product, and keep the code on disk in Triton's cache."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from triton.runtime.cache import get_cache_manager

from ... import cutedsl_math
from ..generated import load
from .cutedsl_gemm import launch
from .cutedsl_plan import Plan

_RELEASE = importlib.metadata.version("nvidia-cutlass-dsl")
_FIRST_RELEASE_TO_CACHE = (4, 9)  # 4.3 cannot load an object file, and those between are untested.
_NAME, _FILE = "product", "product.o"


def compile_plan(plan: Plan, source: str) -> Any:
    """CuTeDSL's compiled function. Recent releases need no GPU for this."""
    table = cutlass.cute.runtime.make_ptr(cutlass.Int64, 0)
    return cutlass.cute.compile(launch, plan, load(source).epilogue, table, CUstream(0))


def load_or_compile(plan: Plan, source: str) -> Any:
    if tuple(map(int, _RELEASE.split(".")[:2])) < _FIRST_RELEASE_TO_CACHE:
        return compile_plan(plan, source)
    cache = get_cache_manager(_key(plan, source))
    if path := cache.get_file(_FILE):
        return cutlass.cute.runtime.load_module(path)[_NAME]
    compiled = compile_plan(plan, source)
    cache.put(compiled.dump_to_object(_NAME), _FILE)
    return compiled


def _key(plan: Plan, source: str) -> str:
    files = (*sorted(Path(__file__).parent.glob("*.py")), Path(cutedsl_math.__file__))
    settings = sorted(each for each in os.environ.items() if each[0].startswith("CUTE_DSL_"))
    versions = _RELEASE, platform.machine(), [file.read_bytes() for file in files]
    return hashlib.sha256(repr((plan, source, settings, versions)).encode()).hexdigest()
