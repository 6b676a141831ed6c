"""``save(check=True)``: run the new file in a fresh process, and compare it with the program."""

from __future__ import annotations

import io
import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import OutputKind

from fxsurgery.capture.pt2 import EXPERTS_MODULE, EXPERTS_OPERATOR
from fxsurgery.errors import ExportError
from fxsurgery.export import portable as inlining
from fxsurgery.export.preparing import example_call, require_plain_inputs
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import skeleton
from fxsurgery.ir.paths import leaves_with_path
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.runtime import running
from fxsurgery.verify.float64 import Float64
from fxsurgery.verify.other_runtime import TIMES_OWN_ERROR, deviation
from fxsurgery.verify.unrounded import Unrounded, rounds_activations

_RUNNER = Path(__file__).with_name("fresh_process.py")
_TIMES_OWN_LOSS = 2.0
_COMPILED = ("pte", "aoti", "onnx")
_OF_EXPERTS = f"transformers::{EXPERTS_OPERATOR}"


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
        if kind == "pt2":
            absent = [name for name in absent if name != _OF_EXPERTS]
        if absent:
            raise ExportError(
                f"A fresh process would not know {', '.join(absent)}. Turn the check off, "
                "or pass portable=True if these are triton_kernel operators."
            )
    random = next(filter(nodes.is_used_draw, program.names), None)
    if random is not None and kind in _COMPILED:
        raise ExportError(
            f"{random.name} draws random numbers, which another runtime draws differently. "
            "Capture the model in eval mode, or turn the check off."
        )


def check(bundle: Bundle, path: Path, kind: str, *, portable: bool) -> None:
    """``path`` lies in a scratch folder, where the inputs and outputs are put too."""
    # What one call writes to buffers shows in the next.
    rounds = 2 if any(program.state for program in bundle.values()) else 1
    alone = portable or kind in _COMPILED
    actual = _run_file(bundle, path, kind, rounds, alone=alone)
    device = running.choose_device(bundle.first, bundle.first.device)
    with running.measuring_on(device):
        expected = _run_entries(bundle, running.Runner(device), rounds)
        if len(actual) != len(expected):
            raise _failure(path, f"it gives {len(actual)} outputs, not {len(expected)}")
        named = dict(zip(expected, running.on_device(actual, device), strict=True))
        truth: running.Runner = Float64(device)
        times = TIMES_OWN_ERROR
        if any(map(rounds_activations, bundle.values())):
            # Integer kernels round a value here and there to the next code, and later layers carry
            # that on. It is right if it loses about as much as the program's own rounding does.
            weights = {name: None for program in bundle.values() for name in program.constants}
            truth, times = Unrounded(device, weights), _TIMES_OWN_LOSS
        problem = deviation(named, expected, lambda: _run_entries(bundle, truth, rounds), times)
    if problem:
        raise _failure(path, problem)


def _run_entries(bundle: Bundle, runner: running.Runner, rounds: int) -> dict[str, Any]:
    outputs, state = {}, dict[Any, Any]()
    for again, program in itertools.product(range(rounds), bundle.values()):
        keys = {name: spec.target for name, spec in program.input_specs.items() if spec.target}
        given = running.arguments_for(program, example_call(program), runner.device)
        places = zip(graphs.placeholders(program.graph), given, strict=True)
        arguments = [state.get(keys.get(node.name), value) for node, value in places]
        with running.same_random_state(runner.device):
            results = runner.run(program.graph_module, arguments)
        state |= {keys[name]: results[i] for i, name in program.written.items() if name in keys}
        specs = zip(program.output_specs, results, strict=True)
        returned = [value for spec, value in specs if spec.kind == OutputKind.USER_OUTPUT]
        leaves = leaves_with_path(skeleton(program.calling.out_spec))
        which = f" of {program.entry}" * (len(bundle) > 1) + " of the second call" * again
        for (path, _), value in zip(leaves, returned, strict=True):
            outputs[f"output{pytree.keystr(path)}{which}"] = value
    return outputs


def _modules_needed(bundle: Bundle) -> list[str]:
    has_experts = any(_OF_EXPERTS in inlining.foreign_operators(each) for each in bundle.values())
    return ["fxsurgery", EXPERTS_MODULE] if has_experts else ["fxsurgery"]


def _run_file(bundle: Bundle, path: Path, kind: str, rounds: int, *, alone: bool) -> list[Any]:
    task = {
        "kind": kind,
        "path": str(path),
        "inputs": {entry: example_call(program) for entry, program in bundle.items()},
        "rounds": rounds,
        "alone": alone,
        "imports": [] if alone else _modules_needed(bundle),
        "written_inputs": {
            entry: sum(name not in program.weights for name in program.written.values())
            for entry, program in bundle.items()
        },
    }
    exchange = path.with_suffix(".exchange")
    serialized = io.BytesIO()
    torch.save(task, serialized)
    exchange.write_bytes(serialized.getbuffer())  # A full disk is then an OSError.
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
