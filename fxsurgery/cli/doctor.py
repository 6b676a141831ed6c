"""What works on this machine. A backend counts as working only once it has been tried."""

from __future__ import annotations

import importlib
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from fxsurgery import ops
from fxsurgery.errors import SurgeryError, in_words, suggestion
from fxsurgery.ir import edge

_REINSTALL = "In a checkout run: pip install ."
_CUDA = "Use a machine with an NVIDIA GPU and a CUDA build of torch; until then references run."


@dataclass(frozen=True)
class Finding:
    name: str
    works: bool
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{'ok' if self.works else 'no':<3} {self.name:<13} {self.detail}"
        return f"{line}\n{'':<18}{self.remedy}" if self.remedy else line

    def as_data(self) -> dict[str, Any]:
        return {"works": self.works, "detail": self.detail, "remedy": self.remedy or None}


class _Missing(SurgeryError):
    def __init__(self, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.remedy = remedy


def _extra(name: str) -> str:
    return f'In a checkout run: pip install ".[{name}]"'


def _versions(*packages: str) -> str:
    return ", ".join(f"{package} {metadata.version(package)}" for package in packages)


def _importing(*packages: str) -> Callable[[], str]:
    def check() -> str:
        versions = _versions(*packages)
        for package in packages:
            importlib.import_module(package)
        return versions

    return check


def _torch() -> str:
    torch.export.export(torch.nn.Identity(), (torch.ones(2),))
    return f"torch {torch.__version__} on Python {platform.python_version()}, {platform.machine()}"


def _gpu() -> str:
    if not torch.cuda.is_available():
        why = "no GPU is visible" if torch.version.cuda else "this torch is built without CUDA"
        raise _Missing(why, _CUDA)
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    torch.ones(1, device="cuda").item()
    size = f"{gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}, CUDA {torch.version.cuda}"


def _require_gpu(what: str, capability: tuple[int, int]) -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < capability:
        needs = ".".join(map(str, capability))
        raise _Missing(what, f"Needs an NVIDIA GPU of compute capability {needs} or above.")


def _triton() -> str:
    version = _importing("triton")()
    _require_gpu(f"{version} is installed, but cannot run here", (8, 0))
    x = torch.linspace(-2, 2, 256, device="cuda").view(4, 64)
    torch.testing.assert_close(ops.gated(x, x, "silu"), ops.gated.reference(x, x, "silu"))
    return f"{version} ran a kernel"


def _fp8() -> str:
    _require_gpu("FP8 products run as references", (8, 9))
    codes = torch.ones(64, 64, device="cuda").to(torch.float8_e4m3fn)
    scale = torch.ones(64, device="cuda")
    product = ops.scaled_linear(codes, scale[:, None], codes, scale, None, torch.bfloat16)
    torch.testing.assert_close(product, torch.full_like(product, 64))
    return "ran an FP8 product"


def _cutedsl() -> str:
    version = _versions("nvidia-cutlass-dsl")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        raise _Missing(f"{version} is installed, but cannot run here", "Needs a Hopper GPU.")
    importlib.import_module("cutlass.cute")
    return f"{version} imports"


def _runtime() -> Any:
    _versions("executorch")
    edge.exir()
    return importlib.import_module("executorch.runtime").Runtime.get()


def _executorch() -> str:
    runtime, x = _runtime(), torch.tensor([-1.0, 2.0])
    lowered = edge.exir().to_edge(torch.export.export(torch.nn.ReLU(), (x,))).to_executorch()
    program = runtime.load_program(lowered.buffer)
    method = program.load_method("forward")
    torch.testing.assert_close(method.execute([x])[0], x.relu())
    return f"{_versions('executorch')} ran a .pte"


def _xnnpack() -> str:
    if not _runtime().backend_registry.is_available("XnnpackBackend"):
        raise _Missing("ExecuTorch's runtime is built without it", "Use ExecuTorch's own wheel.")
    return "registered in ExecuTorch's runtime"


def _compiler() -> str:
    command = [os.environ.get("CXX", "g++"), "--version"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n")[0]


def _graphviz() -> str:
    from fxsurgery.view.picture.layout import TIME_LIMIT, run_graphviz

    run_graphviz("digraph { a -> b }", "svg", TIME_LIMIT)
    return f"drew with {shutil.which('dot') or _versions('pygraphviz')}"


# Each check, and what to do when it fails for a reason of which it says nothing itself.
_CHECKS: dict[str, tuple[Callable[[], str], str]] = {
    "torch": (_torch, "Install torch 2.11 or later."),
    "gpu": (_gpu, "Check the driver with nvidia-smi."),
    "triton": (_triton, "On Linux, install the triton that fits this torch, and a C compiler."),
    "fp8": (_fp8, "Install the triton that fits this torch."),
    "cutedsl": (_cutedsl, _extra("cutedsl")),
    "executorch": (_executorch, _extra("edge")),
    "xnnpack": (_xnnpack, _extra("edge")),
    "compiler": (_compiler, "Inductor needs a C++ compiler: install g++, or set CXX."),
    "graphviz": (_graphviz, _REINSTALL),
    "workbench": (_importing("anywidget", "ipywidgets"), _REINSTALL),
    "jupyterlab": (_importing("jupyterlab"), _extra("lab")),
    "transformers": (_importing("transformers"), _extra("lab")),
}


def with_essentials(required: Iterable[str]) -> set[str]:
    names = {"torch", *required}
    for name in names - _CHECKS.keys():
        known = suggestion(name, _CHECKS) or f" Choose from: {', '.join(_CHECKS)}."
        raise SurgeryError(f"There is no check called {name!r}.{known}")
    return names


def examine() -> list[Finding]:
    return [_finding(name, *check) for name, check in _CHECKS.items()]


def _finding(name: str, check: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding(name, True, check())
    except _Missing as missing:
        return Finding(name, False, str(missing), missing.remedy)
    except metadata.PackageNotFoundError as error:
        return Finding(name, False, f"{error.name} is not installed", remedy)
    except Exception as error:
        return Finding(name, False, in_words(error), remedy)
