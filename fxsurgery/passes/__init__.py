"""The built-in passes. Each is a value: call it with options for a configured copy."""

from collections.abc import Mapping
from types import MappingProxyType

from fxsurgery.passes.decompose_sdpa import decompose_sdpa
from fxsurgery.rewrite import Pass

BUILTIN: Mapping[str, Pass] = MappingProxyType({each.name: each for each in (decompose_sdpa,)})

__all__ = ["BUILTIN", "decompose_sdpa"]
