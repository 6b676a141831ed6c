"""How a custom op is declared: a schema, a PyTorch reference, and a kernel for CUDA."""

from __future__ import annotations

import importlib.resources
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxsurgery.ir.public import public
from fxsurgery.ir.shims import pytree, qualified_name

Implementation = Literal["kernel", "reference"]
Ran = dict[str, set[Implementation]]

_DEFINED: dict[str, CustomOp] = {}
_LIBRARIES: dict[str, torch.library.Library] = {}
_RAN: ContextVar[Ran | None] = ContextVar("implementations_run", default=None)


@public("name overload reference unfit")
@dataclass(frozen=True)
class CustomOp:
    """An operator whose kernel runs on CUDA and whose reference runs everywhere else.

    The reference is plain PyTorch for any device and any floating dtype, float64 included:
    it is also the truth in verification, and what a portable export inlines. ``unfit`` takes
    the operator's arguments, real or fake, and says why the kernel cannot, or gives None.
    """

    name: str
    overload: Any
    reference: Callable[..., Any]
    kernel: Callable[..., Any]
    unfit: Callable[..., str | None]
    kernel_file: str | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overload(*args, **kwargs)

    def kernel_source(self) -> str:
        """The text of the kernel, read without importing Triton."""
        if self.kernel_file is None:
            return inspect.getsource(self.kernel)
        package = importlib.resources.files("fxsurgery.kernels")
        return package.joinpath(self.kernel_file).read_text(encoding="utf-8")


def define_op(
    schema: str,
    *,
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    unfit: Callable[..., str | None] = lambda *args, **kwargs: None,
    kernel_file: str | None = None,
    namespace: str = "fxsurgery",
) -> CustomOp:
    """Register an operator, replacing an earlier one of the same name.

    ``fake`` allocates the outputs and so fixes their layout: ``kernel`` must return that layout,
    and the reference's results are copied into it. ``kernel`` imports Triton when first called.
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
        _LIBRARIES.pop(name)._destroy()
    # The low-level API costs a few microseconds a call; torch.library.custom_op costs tens.
    library = _LIBRARIES[name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(short_name, run_reference, "CompositeExplicitAutograd")
    library.impl(short_name, run_kernel, "CUDA")
    torch.library.register_fake(name, fake, lib=library)
    overload = getattr(getattr(torch.ops, namespace), short_name).default
    _DEFINED[name] = CustomOp(name, overload, reference, kernel, unfit, kernel_file)
    return _DEFINED[name]


def custom_op_for(target: Any) -> CustomOp | None:
    """The definition behind an operator, if it is one of ours."""
    return _DEFINED.get(qualified_name(target))


@contextmanager
def record_implementations() -> Iterator[Ran]:
    """Collect, by op name, whether the kernel or the reference really ran."""
    ran: Ran = {}
    token = _RAN.set(ran)
    try:
        yield ran
    finally:
        _RAN.reset(token)


def _note(name: str, implementation: Implementation) -> None:
    ran = _RAN.get()
    if ran is not None:
        ran.setdefault(name, set()).add(implementation)


def _laid_out_as(result: torch.Tensor | None, layout: torch.Tensor | None) -> torch.Tensor | None:
    # Always a copy: a reference may hand back its input, which an operator must not.
    return None if result is None or layout is None else layout.copy_(result)
