"""The command line's arguments, output and exit codes. The work is in ``commands``.

Nothing of the package is imported at the top: the launcher loads this file without it.
"""

import contextlib
import json
import math
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from enum import IntEnum, StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    CRASHED = 3


class Grouping(StrEnum):
    module = "module"
    op = "op"


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[Path, Argument(metavar="FILE", help="A .pt2 file that you trust.")]
Recipes = Annotated[
    list[Path] | None,
    Option("--recipe", "-r", metavar="FILE", help="A recipe to replay first. Repeatable."),
]
Passes = Annotated[
    list[str] | None,
    Option("--pass", "-p", metavar="NAME", help="A pass to apply after the recipe. Repeatable."),
]
Rules = Annotated[
    list[str] | None,
    Option(
        "--rules",
        metavar="FILE.py",
        help="A Python file or module to run for its rules, kernels and operators. Repeatable.",
    ),
]
Within = Annotated[str | None, Option(metavar="GLOB", help="Show only this module.")]
Device = Annotated[str | None, Option(help="cpu or cuda; by default the GPU when there is one.")]
Inputs = Annotated[
    Path | None,
    Option(metavar="FILE", help="Inputs to verify on: .safetensors, or tensors from torch.save."),
]
MaxKl = Annotated[
    float | None, Option(metavar="NATS", help="Fail if the whole model's logits lose more.")
]
MinSqnr = Annotated[
    float | None, Option(metavar="DB", help="Fail if an output of the whole model keeps less.")
]
Strict = Annotated[
    bool, Option("--strict", help="Fail also on an unchecked site, or a pass that found nothing.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]


def _show_version(asked: bool) -> None:
    if asked:
        try:
            print(f"fxsurgery {metadata.version('fxsurgery')}")
        except metadata.PackageNotFoundError:
            print("fxsurgery, from a checkout that is not installed")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Graph surgery on exported PyTorch models.

    Exit codes: 0 done, 1 a check failed, 2 bad input, 3 an internal error.
    """


@app.command()
def inspect(
    model: Model,
    recipes: Recipes = None,
    passes: Passes = None,
    rules: Rules = None,
    by: Annotated[Grouping, Option(help="What a row stands for.")] = Grouping.module,
    within: Within = None,
    depth: Annotated[int | None, Option(min=1, help="How many levels of modules.")] = None,
    find: Annotated[bool, Option("--find", help="Count each built-in pass's matches.")] = False,
    entry: Annotated[str | None, Option(help="Which entry of several. Default: the first.")] = None,
    as_json: Json = False,
) -> None:
    """Show a program's inputs, outputs and costs."""
    options = (by.value, within, depth, find, entry)
    _run(lambda do: do.inspect(do.Job(model, recipes, passes, rules), *options), as_json)


@app.command()
def draw(
    model: Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .svg, .png or .dot to write.")
    ],
    recipes: Recipes = None,
    passes: Passes = None,
    rules: Rules = None,
    within: Within = None,
    expand: Annotated[
        list[str] | None, Option(metavar="GLOB", help="A module to open; '*' opens all.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw a program, folded by module."""
    _run(lambda do: do.draw(do.Job(model, recipes, passes, rules), output, within, expand), as_json)


@app.command()
def apply(
    model: Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .pt2, .pte, .onnx or .py.")
    ],
    recipes: Recipes = None,
    passes: Passes = None,
    rules: Rules = None,
    portable: Annotated[bool, Option("--portable", help="Only PyTorch's own operators.")] = False,
    backend: Annotated[
        str | None,
        Option(metavar="NAME", help="xnnpack (.pte), aotinductor (.pt2), compressed-tensors."),
    ] = None,
    check: Annotated[
        bool | None,
        Option(
            "--check/--no-check",
            help="Load the file in a fresh process and compare outputs. On for xnnpack.",
        ),
    ] = None,
    entry: Annotated[str | None, Option(help="Write only this entry. Default: all.")] = None,
    verify: Annotated[bool, Option("--verify", help="Write nothing unless it verifies.")] = False,
    device: Device = None,
    inputs: Inputs = None,
    max_kl: MaxKl = None,
    min_sqnr_db: MinSqnr = None,
    strict: Strict = False,
    as_json: Json = False,
) -> None:
    """Rewrite a program and save the result."""
    if not verify and (device or inputs):
        raise typer.BadParameter("--device and --inputs are for verification: add --verify.")
    if not verify and (max_kl, min_sqnr_db) != (None, None):
        raise typer.BadParameter("--max-kl and --min-sqnr-db are for verification: add --verify.")
    saving = {"portable": portable, "backend": backend, "check": check, "entry": entry}

    def work(do: Any) -> Any:
        job = do.Job(model, recipes, passes, rules, strict=strict)
        trial = do.Trial(device, inputs, do.Budget(max_kl, min_sqnr_db)) if verify else None
        return do.apply(job, output, saving, trial)

    _run(work, as_json)


@app.command()
def verify(
    model: Model,
    recipes: Recipes = None,
    passes: Passes = None,
    rules: Rules = None,
    device: Device = None,
    inputs: Inputs = None,
    max_kl: MaxKl = None,
    min_sqnr_db: MinSqnr = None,
    strict: Strict = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="A page to write.")] = None,
    as_json: Json = False,
) -> None:
    """Rewrite a program and check every site against float64."""

    def work(do: Any) -> Any:
        job = do.Job(model, recipes, passes, rules, strict=strict)
        return do.verify(job, do.Trial(device, inputs, do.Budget(max_kl, min_sqnr_db)), report)

    _run(work, as_json)


@app.command()
def compare(
    a: Annotated[Path, Argument(metavar="A.pt2", help="The file to hold the other to.")],
    b: Annotated[Path, Argument(metavar="B.pt2", help="Its port, copy or export.")],
    inputs: Annotated[
        Path | None,
        Option(metavar="FILE", help="One call's inputs: .safetensors, or from torch.save."),
    ] = None,
    rules: Rules = None,
    device: Device = None,
    entry: Annotated[str | None, Option(help="Which entry of several.")] = None,
    as_json: Json = False,
) -> None:
    """Find the first place where two programs differ by more than rounding."""
    _run(lambda do: do.compare(a, b, inputs, rules or (), device, entry), as_json)


@app.command(context_settings={"ignore_unknown_options": True})
def lab(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[FILE] [JUPYTERLAB OPTIONS]",
            help="A .pt2 file or a notebook; then options such as --no-browser.",
        ),
    ] = None,
) -> None:
    """Open the workbench on a file, or else a copy of the tutorial."""
    options = list(arguments or ())
    file = Path(options.pop(0)) if options and not options[0].startswith("-") else None

    def work(_: Any) -> Any:
        from fxsurgery.cli.lab import command_for

        command = command_for(file, options)
        print(f"Opening {command[3]}", flush=True)
        os.execv(command[0], command)

    _run(work, as_json=False)


@app.command()
def doctor(
    require: Annotated[
        list[str] | None, Option(metavar="NAME", help="Fail unless this one works. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Try each backend here, and say how to get those that are missing."""
    _run(lambda do: do.doctor(require or ()), as_json)


def _run(work: Callable[[Any], Any], as_json: bool) -> None:
    """Do a command's work, with whatever it prints kept off standard output."""
    with _stdout_to_stderr(native=as_json), warnings.catch_warnings(record=True) as caught:
        code, text, data = _attempt(work)
    told = []
    for each in caught:
        if each.category.__name__ == "SurgeryWarning":
            told.append(str(each.message))
        else:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
    if as_json:
        document = {"ok": code == Exit.OK, **data, "warnings": told}
        print(json.dumps(_standard(document), indent=2, default=str))
    else:
        for warning in told:
            print(f"warning: {warning}", file=sys.stderr)
        print(text, file=sys.stderr if "error" in data else sys.stdout)
    raise typer.Exit(int(code))


@contextlib.contextmanager
def _stdout_to_stderr(*, native: bool) -> Iterator[None]:
    """``native`` also turns aside what is written past Python, as by a child process."""
    with contextlib.ExitStack() as undo:
        if native:
            saved = os.dup(1)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
        undo.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


def _attempt(work: Callable[[Any], Any]) -> tuple[Exit, str, dict[str, Any]]:
    def told(kind: type, message: str) -> dict[str, Any]:
        return {"error": {"type": kind.__name__, "message": message}}

    try:
        import fxsurgery
        from fxsurgery import SurgeryError, SurgeryWarning
        from fxsurgery.cli import commands

        warnings.simplefilter("always", SurgeryWarning)  # They are part of the result.
        try:
            outcome = work(commands)
        except SurgeryError as error:
            public = next(k for k in type(error).__mro__ if k.__name__ in fxsurgery.__all__)
            text = re.sub(r"(?<=Choose one with )entry='(.*?)'", r"--entry \1", str(error))
            return Exit.BAD_INPUT, f"error: {text}", told(public, text)
    except Exception as error:  # Python's own exit code for this, 1, means "failed" here.
        traceback.print_exc()
        text = "error: an internal error; its traceback is above."
        return Exit.CRASHED, text, told(type(error), str(error))
    return Exit.OK if outcome.ok else Exit.FAILED, outcome.text, outcome.data


def _standard(value: Any) -> Any:
    """JSON has no infinity or NaN: they become strings."""
    if isinstance(value, dict):
        return {key: _standard(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_standard(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def main() -> None:
    app(prog_name="fxsurgery")
