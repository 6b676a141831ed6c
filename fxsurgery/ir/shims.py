"""PyTorch's private names, gathered here so that a new release breaks few other files."""

from __future__ import annotations

import copy
import functools
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.effects import _get_effect
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv, statically_known_true
from torch.fx.node import _side_effectful_functions
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.used_names import UsedNames

__all__ = [
    "SYMBOLIC",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "is_fake",
    "pytree",
    "statically_known_true",
]

any_requires_grad = torch._C._any_requires_grad
below_autograd = torch._C._AutoDispatchBelowAutograd
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # A CPU build has none.

ONNX_REGISTRY_LOGGER = "torch.onnx._internal.exporter._registration"
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
GUARD_NAMES = {**SYMPY_INTERP, "math": math, "inf": math.inf}
_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
_ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": {
        **{code: getattr(torch, name) for code, name in enumerate(_DTYPES.split())},
        15: torch.bfloat16,
        23: torch.float8_e5m2,
        24: torch.float8_e4m3fn,
    },
    "Layout": {0: torch.strided},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
}


def lazy_graph_module(root: torch.nn.Module | dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    """A graph module that generates its Python only when it is called."""
    return _LazyGraphModule(root, graph)


def reserve_names(graph: fx.Graph, like: fx.Graph) -> None:
    """Keep new nodes from taking a name that ``like`` ever used."""
    own, earlier = graph._graph_namespace, like._graph_namespace
    own._used_names = UsedNames.after(earlier._used_names, own._used_names)
    own._base_count.update(earlier._base_count)


def has_plain_inputs(graph: fx.Graph) -> bool:
    """Whether the graph's code takes its placeholders as they are, and flattens no container."""
    return type(graph._codegen) is fx.CodeGen


def set_graph_module(exported: Any, graph_module: fx.GraphModule) -> None:
    exported._graph_module = graph_module


def is_verifier_error(error: Exception) -> bool:
    from torch._export.verifier import SpecViolationError

    return isinstance(error, SpecViolationError)


def stall_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def write_count(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def wrapped_operator(op: Any) -> Any:
    """What an edge operator, or an edge family of overloads, stands for. None for any other."""
    return getattr(op, "_op", None)


def qualified_name(op: Any) -> str:
    """``aten::add`` for an operator or its family of overloads; empty for anything else."""
    return op._schema.name if isinstance(op, OpOverload) else getattr(op, "_qualified_op_name", "")


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def has_declared_effect(op: OpOverload) -> bool:
    """By ``torch.fx.node.has_side_effect``, or in PyTorch's registry of ordered effects."""
    if op in _side_effectful_functions or op.overloadpacket in _side_effectful_functions:
        return True
    return op.namespace != "aten" and _get_effect(op) is not None


def parse_schema(text: str) -> torch.FunctionSchema:
    return torch._C.parse_schema(text)


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def overload_for(family: OpOverloadPacket, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The name of the overload that the arguments select."""
    return torch._C._jit_resolve_packet(qualified_name(family), *args, **kwargs)


def default_of(argument: Any) -> Any:
    """A schema argument's default as Python would pass it; schemas give enums as integers."""
    if not argument.has_default_value():
        return None
    value, kind = argument.default_value, str(argument.real_type)
    for name, members in _ENUMS.items():
        if name in kind and type(value) is int:
            return members.get(value, value)
    return value


def expression(size: Any) -> Any:
    """A size as a hashable value that compares without adding a guard."""
    if not isinstance(size, SYMBOLIC):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def size_text(size: Any) -> str:
    """A size as the user knows it: ``8``, or ``2*batch`` where a ``Dim`` was called that."""
    text = str(expression(size))
    return with_dim_names(text, size.node.shape_env) if isinstance(size, SYMBOLIC) else text


def with_dim_names(text: str, env: ShapeEnv | None) -> str:
    """Text about sizes, with each ``Dim``'s name for its symbol."""
    return _renamed(text, names) if (names := dim_names(env)) else text


def dim_names(env: ShapeEnv | None) -> dict[str, str]:
    if env is None or not (debug_names := env.source_name_to_debug_name):
        return {}
    names: dict[str, str] = {}
    for symbol, sources in env.var_to_sources.items():
        for source in sources:
            # The root of a derived size has no axis of its own, and is a source of its own name.
            name = debug_names.get(source.name, source.name)
            if name.isidentifier():
                names.setdefault(str(symbol), name)
    return {s: debug_names[s] for s in map(str, env.var_to_range) if s in debug_names} | names


def set_dim_names(env: ShapeEnv, names: Mapping[str, str]) -> None:
    """A loaded symbol has no source, so it stands for its own."""
    env.source_name_to_debug_name.update(names)


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


def bounds(value: Any, mode: FakeTensorMode, limits: Mapping[Any, tuple[Any, Any]]) -> Any:
    """The least and the greatest that an integer expression of sizes and ``limits`` can be."""
    import sympy
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    ranges = {} if mode.shape_env is None else dict(mode.shape_env.var_to_range)
    # Tracing assumes sizes of two or more, but a program may be called with fewer.
    ranges = {
        s: ValueRanges(min(r.lower, 0), r.upper) if r.lower == 2 else r for s, r in ranges.items()
    }
    ranges.update({symbol: ValueRanges(*limit) for symbol, limit in limits.items()})
    found = bound_sympy(sympy.sympify(value), ranges)
    return found.lower, found.upper


def example_size(size: Any) -> Any:
    """What a size was for the example inputs; None if it depends on data."""
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def fake_mode_of(graph: fx.Graph) -> FakeTensorMode:
    for node in graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, FakeTensor):
                return value.fake_mode
    return FakeTensorMode(shape_env=ShapeEnv())


@tracing_lock()
def scratch_mode(like: FakeTensorMode | None = None) -> FakeTensorMode:
    """A fake mode that knows the symbols of ``like``, and whose guards stay its own."""
    if like is None or like.shape_env is None:
        env = ShapeEnv()
    else:
        env = copy.copy(like.shape_env)
        vars(env).pop("_check_frozen", None)  # See `before_any_guard`.
        for name, value in vars(like.shape_env).items():
            if isinstance(value, dict | list | set | OrderedSet):
                setattr(env, name, copy.copy(value))
        # Export reasons with sizes of two or more; a loaded program has forgotten that.
        for symbol, allowed in env.var_to_range.items():
            if allowed.is_int and 0 <= allowed.lower < 2 <= allowed.upper and symbol.name[0] == "s":
                env.var_to_range[symbol] = type(allowed)(2, allowed.upper)
        env.fake_tensor_cache = {}
        env.guards, env.deferred_runtime_asserts = [], {}
        env.pending_fresh_unbacked_symbols = []
        env.frozen = env.runtime_asserts_frozen = False
    return FakeTensorMode(shape_env=env, allow_non_fake_inputs=True, static_shapes=True)


def assumptions(mode: FakeTensorMode) -> list[str]:
    """What tracing in a scratch mode assumed about sizes, beyond their declared ranges."""
    env = mode.shape_env
    assert env is not None
    deferred: list[Any] = [
        check for checks in env.deferred_runtime_asserts.values() for check in checks
    ]
    return [with_dim_names(str(guard.expr), env) for guard in (*env.guards, *deferred)]


class WithoutLayoutGuards(torch.overrides.TorchFunctionMode):
    """Forgets the inequalities that operators assume for their results' strides.

    A call that stays whole in the trace holds without them. An equality may have fixed a size.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fakes = (each for each in pytree.tree_leaves(args) if isinstance(each, FakeTensor))
        guards = getattr(next((each.fake_mode.shape_env for each in fakes), None), "guards", [])
        earlier, result = len(guards), func(*args, **(kwargs or {}))
        guards[earlier:] = [each for each in guards[earlier:] if "Eq(" in str(each.expr)]
        return result


def symbol_count(mode: FakeTensorMode) -> int:
    """Grows when an operator such as ``nonzero`` makes a size that depends on data."""
    return 0 if mode.shape_env is None else len(mode.shape_env.var_to_range)


@contextmanager
def computing_metadata(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators on a program's own fake tensors without narrowing its dynamic sizes."""
    with tracing_lock(), ExitStack() as stack:
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(enable_python_dispatcher())
        stack.enter_context(torch.no_grad())
        stack.enter_context(mode)
        yield


@contextmanager
def before_any_guard(mode: FakeTensorMode, stop: Callable[[str], object]) -> Iterator[None]:
    """Call ``stop``, which raises, with what is about to be assumed of a program's own sizes."""
    env: Any = mode.shape_env
    if env is None or not env.var_to_range or "_check_frozen" in vars(env):
        yield
        return

    def check(expr: Any, value: Any) -> None:
        scratch: Any = scratch_mode(mode).shape_env
        if not env._suppress_guards_tls() and scratch._maybe_evaluate_static(expr) is None:
            stop(with_dim_names(str(expr), env))

    env._check_frozen = check
    try:
        yield
    finally:
        del env._check_frozen


@contextmanager
def outside_any_trace() -> Iterator[None]:
    """Rules may run inside a compilation or an autocast block, which must not touch their work."""
    with (
        tracing_lock(),
        _disable_current_modes(),
        torch._guards.tracing(None),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Fake tensors log each error before they raise it; ours are reported as refusals."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    with tracing_lock():
        was_disabled, logger.disabled = logger.disabled, True
        try:
            yield
        finally:
            logger.disabled = was_disabled


@contextmanager
def without_partial_graph() -> Iterator[None]:
    """Export prints all that it had traced before a branch on values: thousands of lines."""
    from torch.export import _trace

    def unless_a_graph(text: Any = "", *more: Any, **options: Any) -> None:
        if text is not getattr(sys.exception(), "partial_fx_graph", None):
            print(text, *more, **options)

    with tracing_lock(), mock.patch.dict(vars(_trace), print=unless_a_graph):
        yield


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def is_batched(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_batchedtensor(value)


def rebuilt_in(mode: FakeTensorMode, value: Any) -> Any:
    """Fresh fake values in ``mode`` with the sizes, strides and symbols of ``value``."""
    if isinstance(value, SYMBOLIC):
        node = value.node
        if node.expr.is_number:
            return node.pytype(node.expr)
        return type(value)(SymNode(node.expr, mode.shape_env, node.pytype, node.hint))
    if isinstance(value, tuple | list):
        return tuple(rebuilt_in(mode, item) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    sizes, strides = rebuilt_in(mode, value.shape), rebuilt_in(mode, value.stride())
    with computing_metadata(mode):
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)


class _IgnoringBackendChoice(torch.overrides.TorchFunctionMode):
    """Some fake kernels pick a backend by size, which assumes nothing about the traced call."""

    def __init__(self, mode: FakeTensorMode, stays_whole: bool) -> None:
        super().__init__()
        self._env = mode.shape_env
        self._names = r"conv(_transpose)?[123]d|convolution"
        self._names += r"|batch_norm|scaled_dot_product_attention" if stays_whole else ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if self._env is None or not re.fullmatch(self._names, name):
            return func(*args, **(kwargs or {}))
        with self._env.suppress_guards():
            return func(*args, **(kwargs or {}))


def trace(
    function: Callable[..., Any],
    values: Sequence[Any],
    mode: FakeTensorMode,
    *,
    decompositions: dict[OpOverload, Callable[..., Any]] | None = None,
    functionalize: bool = False,
) -> fx.GraphModule:
    """Trace to the operators that ``torch.export`` keeps, or below them to remove mutation."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
    from torch.fx.experimental.proxy_tensor import make_fx

    def call(*inputs: Any) -> Any:  # make_fx would miscount a bound method's parameters.
        with _IgnoringBackendChoice(mode, stays_whole=not (functionalize or decompositions)):
            return function(*inputs)

    traced = dispatch_functionalize(call, FunctionalTensorMode()) if functionalize else call
    with outside_any_trace(), quietly(), mode, enable_python_dispatcher():
        return make_fx(traced, decompositions, pre_dispatch=not functionalize)(*values)


@tracing_lock()
def trace_as_run(function: Callable[..., Any], values: Sequence[Any]) -> fx.GraphModule:
    """The operators that run on these real values, along the branches that they take."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, _error_on_data_dependent_ops=False)(*values)


@functools.cache
def _core_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import _core_aten_decompositions_post_autograd

    return _core_aten_decompositions_post_autograd()


def composite_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return op.decompose if op._can_decompose() else None


def core_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """How lowering to Core ATen dissolves ``op``, if it does."""
    return _core_decompositions().get(op) or composite_decomposition(op)


def guards_of(exported: Any) -> tuple[str, ...]:
    """What tracing assumed about the inputs' sizes besides their ranges, as Python text."""
    return tuple(exported._guards_code)


def set_guards(exported: Any, guards: Sequence[str]) -> None:
    exported._guards_code = list(guards)


def as_python(expr: Any, names: Mapping[str, str]) -> str:
    """An expression of sizes as Python text, with ``names`` for its symbols."""
    from torch.utils._sympy.printers import PythonPrinter

    return _renamed(PythonPrinter().doprint(expr), names)


def recorded_guards(sizes: Mapping[str, Any]) -> tuple[str, ...]:
    """The guards that concern ``sizes`` alone, as Python text with their keys for their symbols."""
    dynamic = {name: size.node for name, size in sizes.items() if isinstance(size, torch.SymInt)}
    if not dynamic:
        return ()
    env = next(iter(dynamic.values())).shape_env
    names = {str(node.expr): name for name, node in reversed(dynamic.items())}
    return tuple(
        as_python(guard, names)
        for guard in (env.replace(recorded.expr) for recorded in env.guards)
        if guard.free_symbols and all(str(symbol) in names for symbol in guard.free_symbols)
    )


def check_input_sizes(placeholders: list[fx.Node], values: list[Any], ranges: Any) -> None:
    """Raise RuntimeError where values do not fit the placeholders' sizes and ranges."""
    from torch._export.utils import _check_input_constraints_for_graph

    named: list[Any] = [
        ((pytree.SequenceKey(1), pytree.MappingKey(node.name)), value)
        for node, value in zip(placeholders, values, strict=True)
    ]
    _check_input_constraints_for_graph(placeholders, named, ranges)


def destroy_library(library: torch.library.Library) -> None:
    library._destroy()


def redispatch_below_autograd(op: OpOverload, keys: Any, args: Any, kwargs: Any) -> Any:
    with below_autograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells, in C++, whether distinct tensors are like these in all but their memory."""
    guards: Any = torch._C._dynamo.guards
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guard.check


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer needs to see each operator that is called."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def end_failed_capture(device: int, pool: Any) -> None:
    """A recording that fails leaves the allocator taking memory from its pool."""
    torch._C._cuda_endAllocateToPool(device, pool)
