"""Reading ``.pt2`` files, and the output type that lets them load without the model's library."""

from __future__ import annotations

import os
import re
import zipfile
from collections import OrderedDict
from importlib import import_module
from typing import Any

import torch
from torch.export import ExportedProgram

from fxsurgery.errors import CaptureError, first_line
from fxsurgery.ir.shims import pytree

_OPERATOR = re.compile(r'"target": ?"torch\.ops\.(\w+)\.(\w+)\.')


class Outputs(OrderedDict[str, Any]):
    """Stands in for a library's output class in a saved file: read by key, name or position."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


pytree.register_pytree_node(
    Outputs,
    lambda outputs: (list(outputs.values()), list(outputs)),
    lambda values, keys: Outputs(zip(keys, values, strict=True)),
    serialized_type_name="fxsurgery.Outputs",
    flatten_with_keys_fn=lambda outputs: (
        [(pytree.MappingKey(key), value) for key, value in outputs.items()],
        list(outputs),
    ),
)


def load(path: str | os.PathLike[str]) -> ExportedProgram:
    """``torch.export.load``, with errors that say what is wrong with the file."""
    graph_text = _graph_text(path)
    if "transformers.modeling_outputs" in graph_text:
        try:
            import_module("transformers.modeling_outputs")
        except ImportError as error:
            raise CaptureError(
                f"{path} returns a Hugging Face output class. Install transformers to open it."
            ) from error
    missing = sorted(
        f"{namespace}::{name}"
        for namespace, name in set(_OPERATOR.findall(graph_text))
        if not hasattr(getattr(torch.ops, namespace), name)
    )
    if missing:
        raise CaptureError(
            f"{path} calls operators that are not registered here: {', '.join(missing)}. "
            "Import the code that defines them, then open the file again."
        )
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise CaptureError(
            f"torch {torch.__version__} could not load {path} ({first_line(error)}). "
            "Save it again from the model, with this version of torch."
        ) from error


def _graph_text(path: str | os.PathLike[str]) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            # The end of a truncated archive can look like the whole of one stored inside it.
            if any(member.header_offset for member in archive.infolist()[:1]):
                raise zipfile.BadZipFile
            models = [name for name in archive.namelist() if re.search(r"models/.*\.json$", name)]
            if not models:
                raise CaptureError(
                    f"{path} holds no exported program; it may be a checkpoint. Load it into its "
                    "model and pass that, or pass a file written by torch.export.save."
                )
            return "".join(archive.read(name).decode(errors="replace") for name in models)
    except OSError as error:
        raise CaptureError(
            f"Cannot read {path}: {error.strerror}. Pass the path of a .pt2 file, or a model."
        ) from error
    except zipfile.BadZipFile as error:
        raise CaptureError(
            f"{path} is not a whole .pt2 archive: it is truncated or another kind of file. "
            "Copy it again, or write it with torch.export.save."
        ) from error
