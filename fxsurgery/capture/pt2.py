"""``.pt2`` files, and the output type that lets them load without the model's library."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import IO, Any

import torch
from torch.export import ExportedProgram

from fxsurgery.capture.pt2_contents import code_in, is_extra
from fxsurgery.errors import CaptureError, first_line
from fxsurgery.ir import compiler_shims
from fxsurgery.ir.generation import Generation
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.program import FORWARD
from fxsurgery.ir.shims import pytree

# A file of format 1 has one entry, `forward`, and no manifest.
_MANIFEST, _FORMAT = "fxsurgery.json", 2
_Manifest = tuple[list[str], Generation | None]
_OPERATOR = re.compile(r'"(?:target|as_operator)": ?"torch\.ops\.(\w+)\.(\w+)\.')
_SPEC = re.compile(r'"(in|out)_spec": ?("(?:[^"\\]|\\.)*")')
_NAMES = re.compile(r'\["\w+"(, "\w+")*\]')
EXPERTS_OPERATOR, EXPERTS_MODULE = "grouped_mm_fallback", "transformers.integrations.moe"
_OUTPUTS_MODULE = "transformers.modeling_outputs"
# What a graph's text mentions, the module that registers it, and how an error describes it.
_OF_HUGGING_FACE = (
    (_OUTPUTS_MODULE, _OUTPUTS_MODULE, "returns a Hugging Face output class"),
    (f"transformers.{EXPERTS_OPERATOR}", EXPERTS_MODULE, "calls Hugging Face's grouped product"),
)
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


def load(path: str | os.PathLike[str]) -> tuple[dict[str, ExportedProgram], Generation | None]:
    """The entries of a file that holds only data, or an error that says what is wrong."""
    try:
        with open(path, "rb") as file:
            graph_text, (entries, generation) = _vetted(path, file)
            _require_known(path, graph_text)
            file.seek(0)
            with tracing_lock(), _standing_in_for(_unknown_outputs(path, graph_text)):
                return _deserialized(path, file, entries), generation
    except OSError as error:
        raise CaptureError(
            f"Cannot read {path}: {error.strerror}. Pass the path of a .pt2 file, or a model."
        ) from error


def _deserialized(
    path: str | os.PathLike[str], file: IO[bytes], entries: list[str]
) -> dict[str, ExportedProgram]:
    try:
        if len(entries) == 1:
            return {entries[0]: torch.export.load(file)}
        loaded = compiler_shims.load_programs(file)
        programs = {entry: loaded[entry] for entry in entries}
    except Exception as error:
        raise CaptureError(
            f"torch {torch.__version__} could not load {path} ({first_line(error)}). "
            "Save it again from the model, with this version of torch."
        ) from error
    stored: dict[str, Any] = {}
    for exported in programs.values():
        for table in (exported.state_dict, exported.constants):
            table.update({key: stored.setdefault(key, weight) for key, weight in table.items()})
    return programs


def _unknown_outputs(path: str | os.PathLike[str], graph_text: str) -> set[str]:
    """The output classes that this process has not registered. Each must be a mapping of names."""
    found = set()
    for side, text in _SPEC.findall(graph_text):
        pending = json.loads(json.loads(text) or "[]")[1:]
        for spec in pending:
            pending += spec["children_spec"]
            if spec["type"] is None or spec["type"] in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                continue
            if side == "in" or not _NAMES.fullmatch(str(spec["context"])):
                raise CaptureError(
                    f"{path} {'takes' if side == 'in' else 'returns'} a {spec['type']}, which is "
                    "not registered here. Import the code that defines it, and try again."
                )
            found.add(spec["type"])
    return found


@contextmanager
def _standing_in_for(classes: Collection[str]) -> Iterator[None]:
    pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.update(dict.fromkeys(classes, Outputs))
    try:
        yield
    finally:
        for name in classes:
            del pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]


def save(
    file: IO[bytes],
    programs: Mapping[str, ExportedProgram],
    generation: Generation | None,
    *,
    share: bool,
) -> None:
    """One entry is what ``torch.export.load`` reads. With ``share``, a weight is stored once."""
    first, *others = programs
    described = {"generation": dataclasses.asdict(generation)} if generation else {}
    manifest = {_MANIFEST: json.dumps({"format": _FORMAT, "entries": list(programs), **described})}
    if not others:
        options: dict[str, Any] = {} if first == FORWARD else {"extra_files": manifest}
        torch.export.save(programs[first], file, **options)
        return
    stored: set[str] = set()
    for exported in programs.values() if share else ():
        for table in (exported.state_dict, exported.constants):
            for key in table.keys() & stored:
                empty = torch.zeros(1)  # An earlier entry has it.
                is_parameter = isinstance(table[key], torch.nn.Parameter)
                table[key] = torch.nn.Parameter(empty) if is_parameter else empty
            stored.update(table)
    compiler_shims.save_programs(file, programs, manifest)


def _manifest(path: str | os.PathLike[str], archive: zipfile.ZipFile) -> _Manifest:
    found = [name for name in archive.namelist() if name.endswith(f"/extra/{_MANIFEST}")]
    if not found:
        return [FORWARD], None
    manifest = json.loads(archive.read(found[0]))
    if manifest["format"] != _FORMAT:
        raise CaptureError(
            f"{path} has format {manifest['format']!r:.20}, and this release reads up to "
            f"{_FORMAT}. Upgrade fxsurgery."
        )
    generation = Generation(**manifest["generation"]) if "generation" in manifest else None
    return [str(entry) for entry in manifest["entries"]], generation


def _require_known(path: str | os.PathLike[str], graph_text: str) -> None:
    for mention, module, what in _OF_HUGGING_FACE:
        try:
            if mention in graph_text:
                import_module(module)
        except ImportError as error:
            raise CaptureError(f"{path} {what}. Install transformers to open it.") from error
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


def _vetted(path: str | os.PathLike[str], file: IO[bytes]) -> tuple[str, _Manifest]:
    """The text of the graphs, and what the manifest says."""
    try:
        with zipfile.ZipFile(file) as archive:
            # The end of a truncated archive can look like the whole of one stored inside it.
            if any(member.header_offset for member in archive.infolist()[:1]):
                raise zipfile.BadZipFile
            models = _models(path, [name for name in archive.namelist() if not is_extra(name)])
            _require_intact(path, archive)
            if code := next(code_in(archive), None):
                raise CaptureError(
                    f"{path} holds {code}, which could run code as it loads. "
                    "If you trust the file, pass torch.export.load(path) in place of the path."
                )
            text = "".join(archive.read(name).decode(errors="replace") for name in models)
            return text, _manifest(path, archive)
    except _DAMAGE as error:
        raise CaptureError(
            f"{path} is not a whole .pt2 archive: it is truncated, damaged or another kind of "
            "file. Copy it again, or write it with torch.export.save."
        ) from error


def _require_intact(path: str | os.PathLike[str], archive: zipfile.ZipFile) -> None:
    """PyTorch writes a checksum for each member, and its loader does not read them."""
    if damaged := archive.testzip():
        raise CaptureError(
            f"{path} is damaged: {damaged.partition('/')[2]} does not match its checksum. "
            "Copy the file again, or save it again from the model."
        )


def _models(path: str | os.PathLike[str], names: list[str]) -> list[str]:
    if any("/aotinductor/" in name.lower() for name in names):
        raise CaptureError(
            f"{path} is an AOTInductor package: compiled code, which cannot be rewritten. "
            "Run it with torch._inductor.aoti_load_package, or pass the model itself."
        )
    if any(name.startswith("serialized_") and "/" not in name for name in names):
        raise CaptureError(
            f"{path} was written by executorch.exir.save or by torch 2.7 or older, and its "
            "weights are pickles. If you trust it, load it with that library and pass the program."
        )
    models = [name for name in names if re.search(r"/models/.*\.json$", name)]
    if not models:
        raise CaptureError(
            f"{path} holds no exported program; it may be a checkpoint. Load it into its "
            "model and pass that, or pass a file written by torch.export.save."
        )
    return models
