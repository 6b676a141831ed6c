"""The private names of ``torch.compile``. They are imported late, because that is slow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxsurgery.ir.shims import enable_python_dispatcher, scratch_mode


def inductor_pass_class() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def inductor_loops() -> tuple[Any, Any, Any]:
    """Inductor's loop IR, its context ``V``, and its maker of index symbols."""
    from torch._inductor import ir, utils, virtualized

    return ir, virtualized.V, utils.sympy_index_symbol


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name)


def inductor_mode_settings(mode: str | None) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return list_mode_options(mode) if mode else {}


def compile_with_inductor(
    graph_module: fx.GraphModule, inputs: Sequence[Any], settings: Any
) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph_module, list(inputs), config_patches=settings)


def compile_to_package(module: Any, args: Any, kwargs: Any, settings: Any, path: Path) -> None:
    from torch._inductor import aot_compile
    from torch._inductor.package import package_aoti

    compiled: Any = aot_compile(module, args, kwargs, options=dict(settings))
    package_aoti(str(path), compiled)


def lowering_backend(edit: Callable[[fx.Graph], None]) -> Callable[..., Any]:
    """A backend that lowers as Inductor does, lets ``edit`` change the graph, and then runs it."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def edited(lowered: fx.GraphModule, _: Any) -> Any:
        edit(lowered.graph)
        return make_boxed_func(lowered.forward)

    return aot_autograd(fw_compiler=edited, decompositions=inductor_decompositions())


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled()


def retrace_dynamo_graph(graph_module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """In the operators that export keeps, with the compilation's own symbols."""
    from torch._guards import detect_fake_mode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

    mode = detect_fake_mode(inputs) or scratch_mode()
    fakes = [mode.from_tensor(v) if isinstance(v, torch.Tensor) else v for v in inputs]

    def run(*values: Any) -> Any:
        return PropagateUnbackedSymInts(graph_module).run(*values)

    same_grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
    with same_grad_mode, mode, enable_python_dispatcher():
        return make_fx(run, pre_dispatch=True)(*fakes)


def save_programs(file: Any, programs: Mapping[str, Any], extra_files: Mapping[str, str]) -> None:
    from torch.export.pt2_archive._package import package_pt2

    package_pt2(file, exported_programs=dict(programs), extra_files=dict(extra_files))


def load_programs(file: Any) -> dict[str, Any]:
    from torch.export.pt2_archive._package import load_pt2

    return dict(load_pt2(file).exported_programs)


def mark_dynamic(tensor: torch.Tensor, axes: Sequence[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))


def compiler_errors() -> tuple[type[Exception], type[Exception]]:
    """What Dynamo raises once it has compiled a function too often, and for any failure."""
    from torch._dynamo import exc

    return exc.FailOnRecompileLimitHit, exc.TorchDynamoException


def recompile_limit(count: int) -> Any:
    return torch._dynamo.config.patch(recompile_limit=count)


def unfused_flex_attention(*operands: Any) -> Any:
    """What the ``flex_attention`` operator computes unless it is compiled."""
    from torch._higher_order_ops.flex_attention import math_attention

    return math_attention(*operands)
