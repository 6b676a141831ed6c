"""Read parts of tensors from safetensors files, and make the buffers that such files leave out."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxsurgery.errors import SurgeryError, first_line, suggestion
from fxsurgery.ir.placement import Placement
from fxsurgery.ir.program import Program

_INDEX = "model.safetensors.index.json"
_SAMPLED = 64


class Checkpoint:
    """A file, or a folder of them. ``samples`` gathers a few values of each tensor that is read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.samples = Path(path), list[Tensor]()
        self._files: dict[str, Path] = {}
        for file in _files_at(self.path):
            with _opened(file) as opened:
                for key in opened.keys():  # noqa: SIM118
                    if self._files.setdefault(key, file) != file:
                        raise SurgeryError(
                            f"Both {self._files[key].name} and {file.name} hold {key}. Pass one "
                            "file, or a folder with one checkpoint in it."
                        )

    def find(self, keys: Sequence[str]) -> str | None:
        """The stored name of a weight with these keys. A base model's lack the first part."""
        names = (*keys, *(key.partition(".")[2] for key in keys))
        return next((name for name in names if name in self._files), None)

    def read(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, placement: Placement, rank: int
    ) -> Tensor:
        # Opened for each tensor, so that the pages that were mapped go again.
        with _opened(self._files[name]) as opened:
            stored = opened.get_slice(name)
            if list(stored.get_shape()) != list(shape):
                raise SurgeryError(
                    f"{name} has the shape {list(stored.get_shape())} in {self.path}, and "
                    f"{list(shape)} in the model. Make the model from that checkpoint's config."
                )
            part = placement.take(stored, rank) if placement else opened.get_tensor(name)
            if part.dtype != dtype and not (_is_wide_float(part.dtype) and _is_wide_float(dtype)):
                raise SurgeryError(
                    f"{name} is {part.dtype} in {self.path}, and {dtype} in the model. Read a "
                    "checkpoint that is not quantised, and quantise with a pass."
                )
            first = stored[(slice(1),) * len(shape)] if placement else part.flatten()[:_SAMPLED]
            self.samples.append(first.clone())
            return part.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def missing(self, key: str) -> SurgeryError:
        return SurgeryError(
            f"{self.path} has no {key}.{suggestion(key, self._files)} The files must have the "
            "model's own keys, as save_pretrained(..., save_original_format=False) writes them, "
            "and steps that compute weights must come after tensor_parallel."
        )


def _is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _files_at(path: Path) -> list[Path]:
    if (path / _INDEX).is_file():
        try:
            names = json.loads((path / _INDEX).read_text(encoding="utf-8"))["weight_map"].values()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SurgeryError(
                f"{path / _INDEX} is damaged ({first_line(error)}). Fetch it again."
            ) from error
        return [path / name for name in sorted(set(names))]
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    if not files:
        raise SurgeryError(
            f"There is no safetensors file at {path}. Pass one, or a folder of them, such as "
            "huggingface_hub.snapshot_download returns."
        )
    return files


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import safetensors

    try:
        with safetensors.safe_open(file, framework="pt") as opened:
            yield opened
    except (OSError, safetensors.SafetensorError) as error:
        raise SurgeryError(f"Cannot read {file} ({first_line(error)}). Fetch it again.") from error


def computed_buffers(program: Program, model: Any) -> dict[str, Tensor]:
    """Those of a Hugging Face model, such as RoPE's frequencies, from a copy without parameters."""
    if program.generation is None and not hasattr(model, "config"):
        return {}
    import transformers

    if program.generation is None:
        model_class, config = type(model), copy.deepcopy(model.config)
    elif model_class := getattr(transformers, program.name, None):  # type: ignore[assignment]
        config = model_class.config_class.from_dict(copy.deepcopy(program.generation.config))
    else:
        return {}

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    hook = nn.modules.module.register_module_parameter_registration_hook(emptied)
    try:
        with torch.device("cpu"), torch.random.fork_rng([]):
            empty = model_class(config)
    finally:
        hook.remove()
    saved = empty.state_dict().keys()
    named = empty.named_buffers(remove_duplicate=False)
    return {key: buffer for key, buffer in named if key not in saved and not buffer.is_meta}
