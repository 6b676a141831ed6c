"""The private switches that PyTorch's tracers turn on, so that they can be turned off again."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.fx.traceback
from torch import _C
from torch.fx import _symbolic_trace
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.utils import _python_dispatch

_UNSET = object()
_NEVER_LEFT: list[Any] = []
# Not every release has all of these.
_ATTRIBUTES: tuple[tuple[Any, str], ...] = tuple(
    (owner, name)
    for owner, names in (
        (builtins, "max min"),
        (math, "pow"),
        (torch.nn.Module, "__call__ __getattr__"),
        (torch.compiler, "_is_compiling_flag _is_exporting_flag _is_non_strict_tracing_flag"),
        (torch.fx.traceback, "should_preserve_node_meta _should_preserve_node_meta"),
        (torch._guards._TLS, "tracing_context compile_context"),
        (torch._ops._mode_stack_state_for_pre_dispatch, "_schema_check_mode"),
        (_symbolic_trace, "_is_fx_tracing_flag CURRENT_PATCHER"),
        (getattr(_symbolic_trace, "_is_fx_tracing_tls", None), "flag"),
        (proxy_tensor, "_CURRENT_MAKE_FX_TRACER"),
        (symbolic_shapes.TLS, "suppress_guards ignore_fresh_unbacked_symbols"),
        (_python_dispatch, "_is_in_torch_dispatch_mode _is_in_non_infra_torch_dispatch_mode"),
        (_python_dispatch, "_is_in_any_mode_without_ignore_compile_internals"),
    )
    for name in names.split()
)
_SWITCHES: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.is_grad_enabled, _C._set_grad_enabled),
    (_C._only_lift_cpu_tensors, _C._set_only_lift_cpu_tensors),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_nnpack_enabled, _C._set_nnpack_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._meta_in_tls_dispatch_include, _C._set_meta_in_tls_dispatch_include),
)


@functools.cache
def compile_lock() -> Any:
    """What ``torch.compile`` holds while it compiles, and not while its result runs."""
    from torch._dynamo import convert_frame

    return convert_frame.compile_lock


def as_if_compiling() -> Any:
    """A block in which ``torch.compiler.is_compiling()`` holds. It needs the tracing lock."""
    if session := getattr(torch.compiler, "_compile_session_context", None):
        return session()
    return mock.patch.object(torch.compiler, "_is_compiling_flag", True)  # In torch 2.11.


class Modes:
    """The modes and switches as they are now."""

    def __init__(self) -> None:
        self._dispatch = _python_dispatch._get_current_dispatch_mode_stack()
        self._function = torch.overrides._get_current_function_mode_stack()
        self._pre_dispatch = [torch._ops._mode_stack_state_for_pre_dispatch.get(i) for i in (0, 1)]
        self._included = _C._dispatch_tls_local_include_set()
        self._excluded = _C._dispatch_tls_local_exclude_set()
        self._attributes = [getattr(owner, name, _UNSET) for owner, name in _ATTRIBUTES]
        self._switches = [read() for read, _ in _SWITCHES]

    def restore(self) -> None:
        while _C._len_torch_dispatch_stack():
            _C._pop_torch_dispatch_stack(None)
        for mode in self._dispatch:
            _C._push_on_torch_dispatch_stack(mode)
        while _C._len_torch_function_stack():
            _C._pop_torch_function_stack()
        for function_mode in self._function:
            _C._push_on_torch_function_stack(function_mode)
        for index, mode in enumerate(self._pre_dispatch):
            torch._ops._mode_stack_state_for_pre_dispatch.set(index, mode)
        for (owner, name), value in zip(_ATTRIBUTES, self._attributes, strict=True):
            if value is not _UNSET:
                setattr(owner, name, value)
            elif hasattr(owner, name):
                delattr(owner, name)
        for (read, write), value in zip(_SWITCHES, self._switches, strict=True):
            if read() != value:
                write(value)
        key = _C.DispatchKey.PythonDispatcher
        if _C._dispatch_tls_is_dispatch_key_included(key) and not self._included.has(key):
            # It has state besides its key, which only a guard can reset, and only while it lives.
            _NEVER_LEFT.append(guard := _C._DisablePythonDispatcher())
            guard.__enter__()
        included, excluded = (
            _C._dispatch_tls_local_include_set(),
            _C._dispatch_tls_local_exclude_set(),
        )
        _restore_keys(self._included, included, _C._dispatch_tls_set_dispatch_key_included)
        _restore_keys(self._excluded, excluded, _C._dispatch_tls_set_dispatch_key_excluded)


def _restore_keys(wanted: Any, found: Any, write: Callable[[Any, bool], None]) -> None:
    for keys, value in ((found - wanted, False), (wanted - found, True)):
        while (key := keys.highestPriorityTypeId()) != _C.DispatchKey.Undefined:
            write(key, value)
            keys = keys.remove(key)
