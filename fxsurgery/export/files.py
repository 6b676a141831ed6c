"""Write a program in the format that a file's name asks for, whole or not at all."""

from __future__ import annotations

import errno
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from fxsurgery.capture import pt2
from fxsurgery.capture.pt2 import Outputs
from fxsurgery.errors import ExportError, SurgeryError, SurgeryWarning, first_line
from fxsurgery.export import aoti, checking, onnx_file, pte, source
from fxsurgery.export.portable import made_portable, without_flex_attention
from fxsurgery.export.preparing import require_resolved_weights, with_plain_outputs
from fxsurgery.export.pte import to_edge
from fxsurgery.export.writing import archive_file
from fxsurgery.ir import dim_names, guards
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.program import Program
from fxsurgery.progress import checkpoint

__all__ = ["Backend", "format_of", "made_portable", "save", "to_edge", "write_whole"]

Backend = Literal["xnnpack", "aotinductor", "compressed-tensors"]

_FORMATS = {
    (".pt2", None): "pt2",
    (".pt2", "aotinductor"): "aoti",
    (".pte", None): "pte",
    (".pte", "xnnpack"): "pte",
    (".py", None): "source",
    (".onnx", None): "onnx",
}
_ONE_ENTRY = {"aoti": "An AOTInductor package", "source": "A .py file", "onnx": "An .onnx file"}


def save(
    given: Program | Bundle,
    path: str | os.PathLike[str],
    *,
    portable: bool = False,
    check: bool | None = None,
    backend: Backend | None = None,
) -> Path:
    """Write ``.pt2``, ``.pte``, ``.onnx``, or ``.py`` with ``.safetensors``, whole or not at all.

    ``portable`` leaves only PyTorch's own operators. ``check`` first runs the new file in a
    fresh process and compares its outputs, by default for XNNPACK only.
    ``backend`` is ``"xnnpack"`` to delegate a ``.pte``,
    or ``"aotinductor"`` to compile a ``.pt2`` for the device that the model was captured on.
    """
    path = Path(path)
    kind = format_of(path, backend)
    bundle = Bundle.of(given)
    if kind in _ONE_ENTRY:
        bundle.sole(_ONE_ENTRY[kind])
    for program in bundle.values():
        if program.dialect.name == "edge" and kind != "pte":
            raise ExportError(
                f"A {path.suffix} file cannot hold edge operators. Save a .pte, use "
                "executorch.exir.save(s.exported(), path), or operate on the ATen program."
            )
        require_resolved_weights(program)
        if kind == "onnx":
            onnx_file.require_writable(program, check=bool(check))
        if check:
            checking.require_checkable(program, kind, portable=portable or kind == "onnx")
        if program.guards and kind in ("pte", "aoti", "onnx"):
            _warn_of_guards(program, path)
    if kind == "onnx":
        bundle = Bundle([onnx_file.with_named_tensors(bundle.first)])
    if check is None and backend == "xnnpack":
        check = _can_check_delegate(bundle)
    with _replacing(path) as scratch:
        if kind == "source":
            weights = scratch.with_suffix(".safetensors")
            final_weights = path.resolve().with_suffix(".safetensors")
            source.require_replaceable(path, final_weights)
        inline = portable and kind not in ("pte", "onnx")
        written = Bundle(map(made_portable, bundle.values())) if inline else bundle
        try:
            with tracing_lock():
                if kind == "pte":
                    pte.write(written, scratch, xnnpack=backend == "xnnpack")
                elif kind == "aoti":
                    aoti.write(written.first, scratch)
                elif kind == "onnx":
                    onnx_file.write(written.first, scratch)
                elif kind == "source":
                    source.write(written.first, scratch, weights)
                else:
                    _write_pt2(written, scratch, portable=portable)
        except (SurgeryError, OSError):
            raise
        except Exception as error:
            raise _unwritten(bundle.first, path, backend, error.__cause__ or error) from error
        if check:
            checking.check(bundle, scratch, kind, portable=portable)
        checkpoint()  # The last: source and weights are replaced together.
        if kind == "source":
            _move(weights, final_weights)
        elif (beside := onnx_file.weights_beside(scratch)).exists():
            _move(beside, path.resolve().with_name(beside.name))
    return path


def _can_check_delegate(bundle: Bundle) -> bool:
    try:
        for program in bundle.values():
            checking.require_checkable(program, "pte", portable=False)
    except SurgeryError as error:
        warnings.warn(
            f"XNNPACK computes some operators wrongly, and this file cannot be checked: {error} "
            "Compare its outputs yourself, and pass check=False.",
            SurgeryWarning,
            stacklevel=4,
        )
        return False
    return True


def _warn_of_guards(program: Program, path: Path) -> None:
    needs = " and ".join(guards.with_names(guard, program.user_inputs) for guard in program.guards)
    warnings.warn(
        f"{path.name} is right only while {needs}, and its runtime does not check that. Check it "
        "before each call, or capture the model with those sizes static.",
        SurgeryWarning,
        stacklevel=4,
    )


def write_whole(path: str | os.PathLike[str], content: bytes) -> Path:
    """Write a file. A failure leaves an old one whole."""
    with _replacing(path) as scratch:
        scratch.write_bytes(content)
        checkpoint()
    return Path(path)


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that becomes ``path`` only if the block finishes."""
    name = Path(path).stem + Path(path).suffix.lower()  # PyTorch's writers insist on ".pt2".
    path = Path(path).resolve()
    try:
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.exists() and not path.is_file():  # A rename would destroy the pipe or device.
            raise OSError("It is not an ordinary file")
        with tempfile.TemporaryDirectory(prefix=".fxsurgery-", dir=path.parent) as folder:
            yield Path(folder, name)
            _move(Path(folder, name), path)
    except OSError as error:
        raise ExportError(
            f"Cannot write {path}: {error.strerror or error}. Choose a file in a folder that "
            "exists and has room."
        ) from error


def _move(new: Path, path: Path) -> None:
    if path.exists():
        shutil.copymode(path, new)  # A private file stays private.
    os.replace(new, path)


def format_of(path: Path, backend: str | None = None) -> str:
    suffix = path.suffix.lower()
    if (suffix, None) not in _FORMATS:
        raise ExportError(
            f"Cannot tell the format of {path}: end its name with .pt2, .pte or .py, "
            "with .onnx, or with .html for a report."
        )
    if not isinstance(backend, str | None) or (suffix, backend) not in _FORMATS:
        raise ExportError(
            f"A {path.suffix} file has no backend {backend!r}. Leave it out, or pass 'xnnpack' "
            "with a .pte or 'aotinductor' with a .pt2."
        )
    return _FORMATS[suffix, backend]


def _unwritten(
    program: Program, path: Path, backend: str | None, cause: BaseException
) -> ExportError:
    other = "it without the backend, with static sizes, or in " if backend else ""
    advice = f"Try {other}another format; s.module() and s.exported() still work in this process."
    if "out of memory" in str(cause):
        advice = "Free some of the GPU's memory, or capture the model with smaller example inputs."
    elif re.search("No space left|File too large|quota exceeded", str(cause)):
        advice = "Choose a file in a folder that has room."
    return ExportError(
        f"{program.name} could not be written as {path.name} ({first_line(cause)}). "
        f"No file has changed. {advice}"
    )


def _write_pt2(bundle: Bundle, path: Path, *, portable: bool) -> None:
    bundle = Bundle(map(without_flex_attention, bundle.values()))
    programs = {
        entry: (program if portable else with_plain_outputs(program, Outputs)).exported()
        for entry, program in bundle.items()
    }
    for exported in programs.values():
        dim_names.store(exported.graph_module)
    with archive_file(path) as file:
        # PyTorch alone needs each entry whole.
        pt2.save(file, programs, bundle.first.generation, share=not portable)
