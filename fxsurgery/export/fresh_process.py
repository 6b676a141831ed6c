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


def load_pte(path: str, written_inputs: int) -> Callable[..., Any]:
    from executorch.runtime import Runtime

    method = Runtime.get().load_program(path).load_method("forward")

    def run(*args: Any, **kwargs: Any) -> Any:
        flat = pytree.tree_leaves((args, kwargs))
        return method.execute(pytree.tree_map_only(torch.Tensor, dense, flat))[written_inputs:]

    return run


def load(task: dict[str, Any]) -> Callable[..., Any]:
    kind, path = task["kind"], task["path"]
    if kind == "pte":
        return load_pte(path, task["written_inputs"])
    if task["alone"]:
        barred: dict[str, Any] = {"fxsurgery": None, "transformers": None}
        sys.modules.update(barred)
    if kind == "aoti":
        # torch 2.11's loader uses this module without importing it.
        importlib.import_module("torch._inductor.codecache")
        return torch._inductor.aoti_load_package(path)
    if kind == "source":
        return runpy.run_path(path)["Model"]()
    if not task["alone"]:
        importlib.import_module("fxsurgery")
    return torch.export.load(path).module()


def copied(values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, values)


def main(exchange: str) -> None:
    task = torch.load(exchange, weights_only=True)
    model, outputs = load(task), []
    with torch.no_grad():
        for _ in range(task["calls"]):
            args, kwargs = copied(task["inputs"])
            torch.manual_seed(0)
            outputs += copied(pytree.tree_leaves(model(*args, **kwargs)))
    torch.save(outputs, exchange)


if __name__ == "__main__":
    main(sys.argv[1])
