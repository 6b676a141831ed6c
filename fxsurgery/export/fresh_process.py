"""A script that loads a saved file as its user would, and runs it.

Its one argument is a file that holds the task, and is overwritten with the flat outputs.
It may import nothing of the package, not even the shims.
"""

import importlib
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def dense(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()


def load_pte(path: str, written_inputs: dict[str, int]) -> dict[str, Callable[..., Any]]:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)

    def loaded(entry: str) -> Callable[..., Any]:
        method = program.load_method(entry)

        def run(*args: Any, **kwargs: Any) -> Any:
            flat = pytree.tree_map_only(torch.Tensor, dense, pytree.tree_leaves((args, kwargs)))
            return method.execute(flat)[written_inputs[entry] :]

        return run

    return {entry: loaded(entry) for entry in written_inputs}


def load_onnx(path: str) -> Callable[..., Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*args: Any, **kwargs: Any) -> Any:
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        places = zip(session.get_inputs(), given, strict=True)
        results = session.run(None, {place.name: x.numpy(force=True) for place, x in places})
        return [torch.from_numpy(result) for result in results]

    return run


def load_entries(path: str, entries: list[str]) -> dict[str, Callable[..., Any]]:
    """With PyTorch alone, each entry comes with weights of its own. They are made one."""
    from torch.export.pt2_archive._package import load_pt2

    programs, stored = load_pt2(path).exported_programs, dict[str, Any]()
    for entry in entries:
        for table in (programs[entry].state_dict, programs[entry].constants):
            table.update({key: stored.setdefault(key, weight) for key, weight in table.items()})
    return {entry: programs[entry].module() for entry in entries}


def load(task: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    kind, path, entries = task["kind"], task["path"], list(task["inputs"])
    if kind == "pte":
        return load_pte(path, task["written_inputs"])
    if kind == "onnx":
        return {entries[0]: load_onnx(path)}
    if task["alone"]:
        barred: dict[str, Any] = {"fxsurgery": None, "transformers": None}
        sys.modules.update(barred)
    if kind == "aoti":
        # torch 2.11's loader uses this module without importing it.
        importlib.import_module("torch._inductor.codecache")
        return {entries[0]: torch._inductor.aoti_load_package(path)}
    if kind == "source":
        return {entries[0]: runpy.run_path(path)["Model"]()}
    for module in task["imports"]:
        importlib.import_module(module)
    if len(entries) > 1:
        return load_entries(path, entries)
    return {entries[0]: torch.export.load(path).module()}


def copied(values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, values)


def main(exchange: str) -> None:
    task = torch.load(exchange, weights_only=True)
    methods, outputs = load(task), []
    with torch.no_grad():
        for entry in list(methods) * task["rounds"]:
            args, kwargs = copied(task["inputs"][entry])
            torch.manual_seed(0)
            outputs += copied(pytree.tree_leaves(methods[entry](*args, **kwargs)))
    torch.save(outputs, exchange)


if __name__ == "__main__":
    main(sys.argv[1])
