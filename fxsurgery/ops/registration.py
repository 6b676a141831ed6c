"""Make an operator known to PyTorch: its kernel on CUDA, and its reference everywhere else."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor

from fxsurgery.ir import shims
from fxsurgery.ir.custom_op import DEFINED, NAMESPACE, CustomOp
from fxsurgery.ir.shims import pytree
from fxsurgery.ops.gradient import register_gradient

Implementation = Literal["kernel", "reference"]
Ran = dict[str, set[Implementation]]

_LIBRARIES: dict[str, torch.library.Library] = {}
_RAN: ContextVar[Ran | None] = ContextVar("implementations_run", default=None)


def register_op(
    schema: str,
    *,
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    unfit: Callable[..., str | None] = lambda *args, **kwargs: None,
    kernel_source: Callable[[], str] | None = None,
    flops: Callable[..., Any] | None = None,
    roles: Mapping[str, str] = {},
    differentiable: bool = True,
    namespace: str = NAMESPACE,
) -> CustomOp:
    """Register an operator, replacing an earlier one of the same name.

    ``fake`` allocates the outputs and so fixes their layout: ``kernel`` must return that layout,
    and the reference's results are copied into it.
    """
    short_name = schema.partition("(")[0]
    name = f"{namespace}::{short_name}"

    def run_reference(*args: Any, **kwargs: Any) -> Any:
        _note(name, "reference")
        return pytree.tree_map(_laid_out_as, reference(*args, **kwargs), fake(*args, **kwargs))

    def run_kernel(*args: Any, **kwargs: Any) -> Any:
        _note(name, "kernel")
        return kernel(*args, **kwargs)

    if name in _LIBRARIES:
        shims.destroy_library(_LIBRARIES.pop(name))
    # The low-level API costs a few microseconds a call; torch.library.custom_op costs tens.
    library = _LIBRARIES[name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(short_name, run_reference, "CompositeExplicitAutograd")
    library.impl(short_name, run_kernel, "CUDA")
    torch.library.register_fake(name, fake, lib=library)
    overload = getattr(getattr(torch.ops, namespace), short_name).default
    register_gradient(library, overload, reference if differentiable else None)
    source = kernel_source or (lambda: inspect.getsource(kernel))
    DEFINED[name] = CustomOp(name, overload, reference, kernel, unfit, source, flops, roles)
    return DEFINED[name]


def empty_results(reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """New contiguous tensors like the reference's results, found without computing them."""
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    real = bool(tensors) and type(tensors[0]) in (Tensor, torch.nn.Parameter)
    if real:
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
    return pytree.tree_map_only(
        Tensor,
        lambda t: t.new_empty(t.shape, device=tensors[0].device if real else t.device),
        reference(*args, **kwargs),
    )


@contextmanager
def record_implementations() -> Iterator[Ran]:
    """Collect, by op name, whether the kernel or the reference really ran."""
    ran: Ran = {}
    token = _RAN.set(ran)
    try:
        yield ran
    finally:
        _RAN.reset(token)


def is_recording() -> bool:
    return _RAN.get() is not None


def _note(name: str, implementation: Implementation) -> None:
    ran = _RAN.get()
    if ran is not None:
        ran.setdefault(name, set()).add(implementation)


def _laid_out_as(result: Tensor | None, layout: Tensor | None) -> Tensor | None:
    # Always a copy: a reference may hand back its input, which an operator must not.
    return None if result is None or layout is None else layout.copy_(result)
