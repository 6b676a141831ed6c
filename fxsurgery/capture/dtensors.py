"""A model whose weights are DTensors, as a plain one: this rank's operators and collectives.

``torch.export`` cannot follow DTensor. So the model is traced first where DTensor has done its
work, on fake values that send nothing, and export is then given that trace.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from fxsurgery.capture.copying import copy_modules
from fxsurgery.errors import CaptureError
from fxsurgery.ir import nodes
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.shims import pytree

aten = torch.ops.aten
_MODULES = "fxsurgery_modules"
_WAY_OUT = "Or capture the plain model, and apply passes.tensor_parallel."


def _is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def holds_dtensors(module: nn.Module) -> bool:
    return any(map(_is_dtensor, (*module.parameters(), *module.buffers())))


def export_local(module: nn.Module, inputs: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    """Its weights are the local tensors, under the model's keys."""
    _check(module, inputs, dynamic_shapes)
    stand_in = copy_modules(module, _local)
    whole = _tensors(module)
    leaves, in_spec = pytree.tree_flatten(inputs)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    out_specs = []

    def flat(*values: Tensor) -> list[Any]:
        given = dict(zip(places, values[len(whole) :], strict=True))
        args, kwargs = pytree.tree_unflatten(
            [given.get(*each) for each in enumerate(leaves)], in_spec
        )
        wrapped = dict(
            zip(map(id, whole.values()), map(_like, values, whole.values()), strict=False)
        )
        model = copy_modules(module, lambda tensor: wrapped.get(id(tensor), tensor))
        with _noting_modules(model):
            results, spec = pytree.tree_flatten(model(*args, **kwargs))
        if any(map(_is_dtensor, results)):
            raise CaptureError(
                "The model returns a DTensor, and a program gives plain tensors. Return its "
                f"full_tensor() or to_local(). {_WAY_OUT}"
            )
        out_specs.append(spec)
        # A gradient would lack the other ranks' parts.
        return [each.detach() if isinstance(each, Tensor) else each for each in results]

    examples = [*_tensors(stand_in).values(), *(leaves[place] for place in places)]
    with torch.no_grad():
        traced = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
    _restore_attention(traced.graph)

    @functools.wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        given = pytree.tree_leaves((args, kwargs))
        values = [*_tensors(stand_in).values(), *(given[place] for place in places)]
        with fx.traceback.preserve_node_meta():
            return pytree.tree_unflatten(fx.Interpreter(traced).run(*values), out_specs[0])

    stand_in.forward = forward
    for hooks in (stand_in._forward_pre_hooks, stand_in._forward_hooks):
        hooks.clear()  # They are in the trace.
    exported = torch.export.export(stand_in, *inputs, strict=False)
    for node in exported.graph.nodes:
        if stack := node.meta.pop("custom", {}).get(_MODULES):
            node.meta["nn_module_stack"] = {path or "root": (path, kind) for path, kind in stack}
    return exported


def _check(module: nn.Module, inputs: Inputs, dynamic_shapes: Any) -> None:
    gathering = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if any(isinstance(each, gathering) for each in module.modules()):
        raise CaptureError(
            "FSDP gathers and frees the weights in hooks, which no graph holds. Capture the model "
            "before fully_shard."
        )
    if dynamic_shapes is not None:
        raise CaptureError(
            "DTensor chooses its collectives for the example's sizes, so those cannot be dynamic, "
            f"as generation needs them to be. Capture it for one size. {_WAY_OUT}"
        )
    if any(map(_is_dtensor, pytree.tree_leaves(inputs))):
        raise CaptureError(
            f"An input is a DTensor. Pass a plain tensor, and wrap it in forward. {_WAY_OUT}"
        )


def _tensors(module: nn.Module) -> dict[str, Any]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _local(tensor: Any) -> Tensor:
    plain: Tensor = (tensor.to_local() if _is_dtensor(tensor) else tensor).detach()
    return nn.Parameter(plain, False) if isinstance(tensor, nn.Parameter) else plain


def _like(local: Tensor, whole: Any) -> Any:
    if not _is_dtensor(whole):
        return local
    layout = {"shape": whole.shape, "stride": whole.stride()}
    return type(whole).from_local(local, whole.device_mesh, whole.placements, **layout)


@contextmanager
def _noting_modules(model: nn.Module) -> Iterator[None]:
    """Note in each node which modules made it. A module's hooks, and their collectives, count."""
    graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
    stack: list[tuple[str, str]] = []

    def note() -> None:
        for node in reversed(graph.nodes):
            if _MODULES in node.meta.get("custom", {}):
                break
            node.meta["custom"] = {_MODULES: tuple(stack)}

    def enter(path: str, module: nn.Module, _: Any) -> None:
        note()
        stack.append((path, f"{type(module).__module__}.{type(module).__qualname__}"))

    def leave(*_: Any) -> None:
        note()
        stack.pop()

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            entering = functools.partial(enter, path)
            hooks.enter_context(module.register_forward_pre_hook(entering, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave))
        yield


def _restore_attention(graph: fx.Graph) -> None:
    """The trace has one device's kernel for attention, where passes look for the operator."""
    for node in list(graph.nodes):
        name = nodes.op_name(node)
        is_kernel = name.startswith("_scaled_dot_product") and "math" not in name
        used: Sequence[fx.Node] = [user for user in node.users if user.users]
        if is_kernel and [user.args[1] for user in used] == [0]:
            named = nodes.arguments(node)
            query, key = (nodes.value_of(named[each]) for each in ("query", "key"))
            mask = named.get("attn_mask", named.get("attn_bias"))
            args = (
                named["query"],
                named["key"],
                named["value"],
                mask,
                named["dropout_p"],
                named["is_causal"],
            )
            options = {"scale": named["scale"], "enable_gqa": query.shape[-3] != key.shape[-3]}
            with graph.inserting_before(node):
                whole = graph.call_function(
                    aten.scaled_dot_product_attention.default, args, options
                )
            whole.meta = dict(used[0].meta)
            used[0].replace_all_uses_with(whole)
            for dead in (*node.users, node):
                graph.erase_node(dead)
