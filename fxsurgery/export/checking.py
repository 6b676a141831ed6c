"""``save(check=True)``: run the new file in a fresh process, and compare it with the program."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind

from fxsurgery.errors import ExportError
from fxsurgery.export import portable as inlining
from fxsurgery.export.preparing import example_call, require_plain_inputs
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.calling import skeleton
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.measure import running
from fxsurgery.measure.compare import Truth, identical
from fxsurgery.measure.float64 import Float64
from fxsurgery.measure.outputs import mismatch

_RUNNER = Path(__file__).with_name("fresh_process.py")
_COMPILED = ("pte", "aoti")
# Other kernels sum in another order. A file may err this many times as much as the program does,
# plus the larger of one rounding of the output and what a long, plain float32 sum loses.
_TIMES_OWN_ERROR = 4
_LEAST_SLACK, _MOST_SLACK = 1e-5, 2.0**-7


class CheckFailed(ExportError):
    """The file was written, and does not do what the program does."""


def require_checkable(program: Program, kind: str, *, portable: bool) -> None:
    """Refuse, before any long work, what a fresh process could not run or repeat."""
    program.flat_inputs()
    running.choose_device(program, program.device)
    require_plain_inputs(program)
    if kind != "pte" and not portable:
        absent = inlining.foreign_operators(program)
        if kind != "aoti":
            absent += inlining.users_kernels(program)
        if absent:
            raise ExportError(
                f"A fresh process would not know {', '.join(absent)}. Turn the check off, "
                "or pass portable=True if these are triton_kernel operators."
            )
    random = next(filter(nodes.is_random, program.names), None)
    if random is not None and kind in _COMPILED:
        raise ExportError(
            f"{random.name} draws random numbers, which another runtime draws differently. "
            "Capture the model in eval mode, or turn the check off."
        )


def check(program: Program, path: Path, kind: str, *, portable: bool) -> None:
    """``path`` lies in a scratch folder, where the inputs and outputs are put too."""
    # What one call writes to buffers shows in the next.
    calls = 2 if any(name in program.weights for name in program.written.values()) else 1
    alone = portable or kind in _COMPILED
    actual = _run_file(program, path, kind, calls, alone=alone)
    device = running.choose_device(program, program.device)
    with running.measuring_on(device):
        expected = _run_program(program, running.Runner(device), calls)
        if len(actual) != len(expected):
            raise _failure(path, f"it gives {len(actual)} outputs, not {len(expected)}")
        named = dict(zip(expected, running.on_device(actual, device), strict=True))
        problem = mismatch(expected, named)
        if not problem and not all(map(identical, expected.values(), named.values())):
            truth = _run_program(program, Float64(device), calls)
            problems = (_excess(name, named[name], expected[name], truth[name]) for name in named)
            problem = next(filter(None, problems), "")
    if problem:
        raise _failure(path, problem)


def _excess(name: str, actual: Any, expected: Any, exact: Any) -> str:
    if identical(actual, expected):
        return ""
    same_shape = getattr(exact, "shape", None) == getattr(expected, "shape", None)
    truth = Truth(exact if same_shape else expected)
    floating = isinstance(expected, Tensor) and expected.is_floating_point()
    rounding = torch.finfo(expected.dtype).eps if floating else 0.0
    slack = min(max(rounding, _LEAST_SLACK), _MOST_SLACK)
    error, own = truth.distance(actual).l2, truth.distance(expected).l2
    if error <= _TIMES_OWN_ERROR * own + slack:
        return ""
    return (
        f"{name} has a relative error of {error:.1e} against float64, where the program's is "
        f"{own:.1e}; it has {truth.worst_place(actual)}"
    )


def _run_program(program: Program, runner: running.Runner, calls: int) -> dict[str, Any]:
    leaves = pytree.tree_leaves_with_path(skeleton(program.calling.out_spec))
    places = [node.name for node in graphs.placeholders(program.graph)]
    outputs, state = {}, dict[str, Any]()
    for call in range(calls):
        given = running.arguments_for(program, example_call(program), runner.device)
        arguments = [state.get(name, value) for name, value in zip(places, given, strict=True)]
        with running.same_random_state(runner.device):
            results = runner.run(program.graph_module, arguments)
        state = {name: results[i] for i, name in program.written.items() if name in program.weights}
        specs = zip(program.output_specs, results, strict=True)
        returned = [value for spec, value in specs if spec.kind == OutputKind.USER_OUTPUT]
        for (keys, _), value in zip(leaves, returned, strict=True):
            outputs[f"output{pytree.keystr(keys)}{' of the second call' * call}"] = value
    return outputs


def _run_file(program: Program, path: Path, kind: str, calls: int, *, alone: bool) -> list[Any]:
    task = {
        "kind": kind,
        "path": str(path),
        "inputs": example_call(program),
        "calls": calls,
        "alone": alone,
        "written_inputs": sum(name not in program.weights for name in program.written.values()),
    }
    exchange = path.with_suffix(".exchange")
    torch.save(task, exchange)
    done = subprocess.run(
        [sys.executable, "-P", "-B", _RUNNER, exchange],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        error = _failure(path, f"a fresh process stopped with status {done.returncode}: {last}")
        error.add_note(done.stderr[-4000:])
        raise error
    outputs: list[Any] = torch.load(exchange, weights_only=True)
    return outputs


def _failure(path: Path, problem: str) -> CheckFailed:
    return CheckFailed(
        f"The check of {path.name} failed: {problem}. No file has changed. "
        "Try another format or backend, or turn the check off to keep the file and examine it."
    )
