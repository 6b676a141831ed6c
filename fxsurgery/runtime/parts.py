"""A copy of a model in which the captured submodules run their programs."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from fxsurgery.capture.copying import copy_modules
from fxsurgery.capture.decoders import drop_caches
from fxsurgery.capture.parts import Parts, path_of
from fxsurgery.capture.recording import tensors_by_key
from fxsurgery.errors import SurgeryError, SurgeryWarning
from fxsurgery.ir import graphs
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.program import FORWARD, Program
from fxsurgery.runtime.module import Entry, Slot, require_gpu_for


def with_parts(
    parts: Parts,
    bundle: Bundle,
    *,
    compile: bool | frozenset[str] = False,
    cuda_graph: bool = False,
) -> nn.Module:
    """The copy shares the model's weights, and has its own of whatever may be written."""
    require_gpu_for(cuda_graph)
    if bundle.share:
        raise SurgeryError(
            "A model captured in parts keeps its whole weights for the code around them, so it "
            "cannot run split. Undo tensor_parallel, or capture the model whole."
        )
    tensors = tensors_by_key(parts.model)
    state = {id(tensors[key]) for key in bundle.first.shared_state if key in tensors}
    read = {id(weight) for p in parts.captured.values() for weight in p.constants.values()}

    def own(tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        shared = id(tensor) not in state and (is_parameter or id(tensor) in read)
        data = tensor.detach() if shared else tensor.detach().clone()
        return nn.Parameter(data, tensor.requires_grad) if is_parameter else data

    model = copy_modules(parts.model, own)
    drop_caches(model, of_root=FORWARD not in bundle)
    for name, program in bundle.items():
        module = model.get_submodule(path_of(name))
        slots = _slots(model, program, parts.captured[name], tensors)
        compiled = name in compile if isinstance(compile, frozenset) else compile
        module.forward = _Part(
            module, program, slots, Entry(program, slots, compiled, cuda_graph, None)
        )
    return model


def _slots(
    model: nn.Module, program: Program, captured: Program, tensors: dict[str, Tensor]
) -> dict[str, Slot]:
    """A part reads the copy's own tensors, so that Python and the part see each other's writes."""
    originals = {captured.input_specs[n].target: weight for n, weight in captured.weights.items()}
    part, slots = model.get_submodule(path_of(program.entry)), dict[str, Slot]()
    for placeholder, weight in program.private_weights().items():
        key = str(program.input_specs[placeholder].target)
        unchanged = (
            placeholder in program.state or originals.get(key) is program.weights[placeholder]
        )
        if key in tensors and unchanged:
            path, _, name = key.rpartition(".")
            owner = model.get_submodule(path)
        else:  # A step made it. As a buffer it moves with the module, and stays out of its files.
            owner, name = part, graphs.unused_name(f"_{placeholder}", dir(part))
            owner.register_buffer(name, weight.detach(), persistent=False)
        table: Any = owner._parameters if name in owner._parameters else owner._buffers
        slots[placeholder] = table, name
    return slots


class _Part:
    """A submodule's ``forward``. A call that the program was not captured for runs the original."""

    def __init__(
        self, module: nn.Module, program: Program, slots: dict[str, Slot], entry: Entry
    ) -> None:
        self._module, self._program, self._entry = module, program, entry
        self._original, self._training = module.forward, module.training
        self._weights = [(slot, slot[0][slot[1]].dtype) for slot in slots.values()]
        self._warned = False
        self.__signature__ = inspect.signature(module.forward)  # Hugging Face reads it.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            given = self._checked(args, kwargs)
        except SurgeryError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{self._program.title} runs as the model's own Python for this call, "
                    f"without your steps. {error}",
                    SurgeryWarning,
                    stacklevel=2,
                )
            return self._original(*args, **kwargs)
        tensors = [*(table[name] for (table, name), _ in self._weights[:1]), *given]
        device = next((each.device for each in tensors if torch.is_tensor(each)), None)
        if device is not None and device != self._entry.device:
            self._entry.lower_for(device)
        return self._entry.call(*args, **kwargs)

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if self._module.training != self._training:
            raise SurgeryError("It was captured in the other of train() and eval().")
        if any(table[name].dtype != dtype for (table, name), dtype in self._weights):
            raise SurgeryError("Its weights were cast. Cast the model, then capture it.")
        given = self._program.calling.flatten(args, kwargs)
        self._entry.check(given)
        return given
