"""Reading ``.pt2`` files, and the output type that lets them load without the model's library."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections import OrderedDict
from importlib import import_module
from typing import IO, Any

import torch
from torch.export import ExportedProgram

from fxsurgery.errors import CaptureError, first_line
from fxsurgery.ir.pt2_contents import code_in
from fxsurgery.ir.shims import pytree

_OPERATOR = re.compile(r'"(?:target|as_operator)": ?"torch\.ops\.(\w+)\.(\w+)\.')
# What reading a damaged archive, or the JSON and pickles in it, may raise.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SyntaxError),
    *(AttributeError, LookupError, TypeError, ValueError),
)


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
    """``torch.export.load`` for files that hold only data, with errors that say what is wrong."""
    try:
        with open(path, "rb") as file:
            _require_known(path, _vetted_graph_text(path, file))
            file.seek(0)
            return _deserialized(path, file)
    except OSError as error:
        raise CaptureError(
            f"Cannot read {path}: {error.strerror}. Pass the path of a .pt2 file, or a model."
        ) from error


def _deserialized(path: str | os.PathLike[str], file: IO[bytes]) -> ExportedProgram:
    try:
        return torch.export.load(file)
    except Exception as error:
        raise CaptureError(
            f"torch {torch.__version__} could not load {path} ({first_line(error)}). "
            "Save it again from the model, with this version of torch."
        ) from error


def _require_known(path: str | os.PathLike[str], graph_text: str) -> None:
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
    if re.search(r'"type": ?"cuda"', graph_text) and not torch.cuda.is_available():
        raise CaptureError(
            f"{path} was captured on a GPU, and this machine has none. "
            "Open it where there is one, or capture the model on the CPU."
        )


def _vetted_graph_text(path: str | os.PathLike[str], file: IO[bytes]) -> str:
    try:
        with zipfile.ZipFile(file) as archive:
            # The end of a truncated archive can look like the whole of one stored inside it.
            if any(member.header_offset for member in archive.infolist()[:1]):
                raise zipfile.BadZipFile
            models = _models(path, archive.namelist())
            if code := next(code_in(archive), None):
                raise CaptureError(
                    f"{path} holds {code}, which could run code as it loads. "
                    "If you trust the file, pass torch.export.load(path) in place of the path."
                )
            return "".join(archive.read(name).decode(errors="replace") for name in models)
    except _DAMAGE as error:
        raise CaptureError(
            f"{path} is not a whole .pt2 archive: it is truncated, damaged or another kind of "
            "file. Copy it again, or write it with torch.export.save."
        ) from error


def _models(path: str | os.PathLike[str], names: list[str]) -> list[str]:
    if any("/aotinductor/" in name.lower() for name in names):
        raise CaptureError(
            f"{path} is an AOTInductor package: compiled code, which cannot be rewritten. "
            "Run it with torch._inductor.aoti_load_package, or pass the model itself."
        )
    if any(name.startswith("serialized_") for name in names):
        raise CaptureError(
            f"{path} was written by executorch.exir.save or by torch 2.7 or older, and its "
            "weights are pickles. If you trust it, load it with that library and pass the program."
        )
    models = [name for name in names if re.search(r"models/.*\.json$", name)]
    if not models:
        raise CaptureError(
            f"{path} holds no exported program; it may be a checkpoint. Load it into its "
            "model and pass that, or pass a file written by torch.export.save."
        )
    return models
