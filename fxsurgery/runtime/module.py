"""A bundle as an ``nn.Module`` that is called like the original model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.export.graph_signature import InputKind, InputSpec

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import graphs, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import in_order
from fxsurgery.ir.generation import DECODE
from fxsurgery.ir.program import FORWARD, Program
from fxsurgery.runtime import ranks
from fxsurgery.runtime.cuda_graph import Replayed, check_recordable
from fxsurgery.runtime.decoding import Decoder
from fxsurgery.runtime.holders import Holder, Submodules
from fxsurgery.runtime.lower import Run, lower

Slot = tuple[dict[str, Any], str]  # Where a weight lies. Looking it up by getattr is slow.

_SHAPES_REMEMBERED = 256
_OF_HUGGING_FACE = ("generate", "generation_config", "config")


class ProgramModule(nn.Module):
    """Holds the weights under their original names, sharing memory with the model.

    Each entry is a method. Buffers that they write are the module's own copies. ``.to(device)``
    moves the graphs too. ``paths`` are the model's submodules, which cannot be replaced here.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        compile: bool | frozenset[str] = False,
        cuda_graph: bool = False,
        paths: Collection[str] = (),
    ) -> None:
        super().__init__()
        require_gpu_for(cuda_graph)
        self.training, group = False, ranks.group_for(bundle, cuda_graph)
        known = {*paths, *(path for program in bundle.values() for path in program.modules)}
        vars(self)["_modules"] = Submodules(weightless=known)
        fresh, held, programs = dict[int, Any](), dict[str, Slot](), list[Program]()
        self._entries: dict[str, Entry] = {}
        for name, program in bundle.items():
            slots, own = {}, program.private_weights(fresh)
            # A weight that a step has made knows how, and would keep its sources alive.
            initial = {placeholder: program.weights[placeholder] for placeholder in program.state}
            programs.append(program := replace(program, weights=own | initial))
            for placeholder, weight in own.items():
                spec = program.input_specs[placeholder]
                if spec.target not in held:
                    held[str(spec.target)] = self._hold(spec, weight)
                slots[placeholder] = held[str(spec.target)]
            compiled = name in compile if isinstance(compile, frozenset) else bool(compile)
            # A prompt's length is new each time, so a recording of it would never pay.
            replayed = cuda_graph and (program.generation is None or name == DECODE)
            self._entries[name] = Entry(program, slots, compiled, replayed, group)
        self._bundle, self._held, self._generator = Bundle(programs), held, None
        self._forward = self._entries[name] if len(bundle) == 1 else self._entries.get(FORWARD)

    def _hold(self, spec: InputSpec, weight: Any) -> Slot:
        path, _, name = str(spec.target).rpartition(".")
        owner: nn.Module = self
        for inner in graphs.enclosing([path]):
            part = inner.rpartition(".")[2]
            if part not in owner._modules:
                owner.add_module(part, Holder(inner))
            owner = owner.get_submodule(part)
        if isinstance(weight, torch.Tensor) and spec.kind != InputKind.PARAMETER:
            owner.register_buffer(name, weight, persistent=bool(spec.persistent))
        else:
            setattr(owner, name, weight)
        tables: list[Any] = [owner._parameters, owner._buffers, vars(owner)]
        return next(table for table in tables if name in table), name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward is None:
            first, *_ = self._entries
            raise SurgeryError(
                f"This module has the entries {', '.join(self._entries)}, and no forward. "
                f"Call one of them, such as module.{first}(...)."
            )
        return self._forward.call(*args, **kwargs)

    def _decoder(self) -> Decoder:
        state = {key: table[name] for key, (table, name) in self._held.items() if name in table}
        entries, run = self._entries, self._entries[DECODE]._run
        latest = run.latest if isinstance(run, Replayed) else None

        def call(name: str, *given: Any) -> Any:
            return entries[name].call(*given)

        return Decoder(self._bundle, call, state, latest, entries[DECODE].is_share)

    def _hugging_face(self) -> Any:
        if self._generator is None:
            from fxsurgery.runtime.hugging_face import generator_for

            vars(self)["_generator"] = generator_for(self._bundle.generation)
        return self._generator

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_generator": None}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "generation_config" and self._bundle.generates:
            self._hugging_face().generation_config = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_HUGGING_FACE and "_bundle" in vars(self) and self._bundle.generates:
            generator = self._hugging_face()
            return (
                partial(generator.run, self._decoder)
                if name == "generate"
                else getattr(generator, name)
            )
        entries = vars(self).get("_entries", ())
        if name == "generate" and name not in entries:
            raise AttributeError(
                "Only the module of Surgery.for_generation(model, max_length=...) has generate."
            )
        return entries[name].call if name in entries else super().__getattr__(name)

    def __dir__(self) -> list[str]:
        return sorted(
            {*super().__dir__(), *self._entries, *_OF_HUGGING_FACE * self._bundle.generates}
        )

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        now = next(iter(self._entries.values())).device
        for dtype in {tensor.dtype for tensor in (*self.parameters(), *self.buffers())}:
            if fn(torch.empty(0, dtype=dtype, device=now)).dtype != dtype:
                raise SurgeryError(
                    "A captured graph has its dtypes built in, so its module cannot be cast. "
                    "Cast the model, then capture it."
                )
        device = fn(torch.empty(0, device=now)).device
        super()._apply(fn, recurse)
        held = next(iter([*self.parameters(), *self.buffers()]), None)
        for entry in self._entries.values():
            entry.lower_for(device if held is None else held.device)
        return self


class Entry:
    """One method of the module: from a call's arguments to the lowered program, and back."""

    def __init__(
        self,
        program: Program,
        slots: dict[str, Slot],
        compile: bool,
        cuda_graph: bool,
        group: str | None,
    ) -> None:
        self._group, self.is_share = group, group not in (None, ranks.ALONE)
        self._has_run = False
        self._program, self._compile, self._cuda_graph = program, compile, cuda_graph
        self._calling, self._orders = program.calling, program.input_orders
        spec = program.calling.out_spec
        self._unflatten = _first if spec.is_leaf() else spec.unflatten
        self._slots = [slots.get(node.name) for node in graphs.placeholders(program.graph)]
        written = program.written.values()
        self._written_inputs = [i for i, n in enumerate(program.user_inputs) if n.name in written]
        self._accepted: set[Any] = set()
        self._like_the_last: Callable[..., bool] = _never
        if cuda_graph:
            check_recordable(program, torch.device("cpu"))
        self.lower_for(program.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_like_the_last": _never}  # A guard cannot be copied.

    def lower_for(self, device: torch.device) -> None:
        self.device, self.lowered = (
            device,
            lower(self._program, device, compile=self._compile, group=self._group),
        )
        self._autocast = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        self._traceable: Run = self.lowered.traceable
        self._run: Run = Replayed(self.lowered, self._program) if self._cuda_graph else self.lowered

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_share and (torch.is_grad_enabled() or not self._has_run):
            return self._call_as_share(args, kwargs)
        # The graph has its dtypes built in, and our operators take no others.
        if torch.is_autocast_enabled(self._autocast):
            with torch.autocast(self._autocast, enabled=False):
                return self._call(args, kwargs)
        return self._call(args, kwargs)

    def _call_as_share(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = self._calling.flatten(args, kwargs)
        ranks.refuse_gradients(given)
        # Once only: comparing takes a collective, and makes the host wait for the GPU.
        if not self._has_run and not torch.compiler.is_compiling():
            ranks.require_same_inputs(f"the first call of {self._program.entry}", given)
        self._has_run = True
        with torch.no_grad():
            return self.call(*args, **kwargs)

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = self._calling.flatten(args, kwargs)
        tracing = torch.compiler.is_compiling()
        if not tracing and self._like_the_last(*given):
            return self._unflatten(self._run(*self.values(given)))
        if not tracing:
            self.check(given)
        ordered = [in_order(*pair) for pair in zip(given, self._orders, strict=True)]
        results = (self._traceable if tracing else self._run)(*self.values(ordered))
        for index in self._written_inputs:
            if ordered[index] is not given[index]:
                with torch.no_grad():
                    given[index].copy_(ordered[index])
        # Which memory a written input shares must be asked at each call.
        usual = not (tracing or self._written_inputs or shims.is_intercepted())
        if usual and all(map(_is_plain, given, ordered)):
            self._like_the_last = shims.layout_guard(given)
        return self._unflatten(results)

    def values(self, given: Sequence[Any]) -> list[Any]:
        """A value for each placeholder."""
        remaining = iter(given)
        try:
            return [next(remaining) if slot is None else slot[0][slot[1]] for slot in self._slots]
        except KeyError as error:
            raise SurgeryError(
                f"The module's weight {error} has been removed or parametrised, and its graph "
                "reads it as it is. Assign a tensor to it, or take a new s.module()."
            ) from None

    def check(self, given: list[Any]) -> None:
        key = tuple([(v.shape, v.dtype) if isinstance(v, torch.Tensor) else repr(v) for v in given])
        if key not in self._accepted:
            self._program.check_inputs(given)
            if len(self._accepted) < _SHAPES_REMEMBERED:
                self._accepted.add(key)
        for index in self._written_inputs:
            for other, value in enumerate(given):
                if other != index and _same_memory(given[index], value):
                    names = [node.name for node in self._program.user_inputs]
                    raise SurgeryError(
                        f"The program writes to {names[index]!r}, and {names[other]!r} is the same "
                        "memory, which it was not captured for. Pass a clone for one of them."
                    )


def require_gpu_for(cuda_graph: bool) -> None:
    if cuda_graph and not torch.cuda.is_available():
        raise SurgeryError("cuda_graph=True needs a CUDA GPU, and there is none. Leave it off.")


def _first(results: Sequence[Any]) -> Any:
    return results[0]


def _never(*_: Any) -> bool:
    return False


def _is_plain(given: Any, ordered: Any) -> bool:
    return given is ordered and type(given) is torch.Tensor and given.layout == torch.strided


def _same_memory(tensor: torch.Tensor, other: Any) -> bool:
    """Other overlaps are not looked for: slices of one cache may interleave and share nothing."""
    plain = type(tensor) is type(other) is torch.Tensor and other.layout == torch.strided
    return plain and tensor.numel() > 0 and tensor.data_ptr() == other.data_ptr() != 0
