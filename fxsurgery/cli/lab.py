"""The notebook that ``fxsurgery lab`` opens. It is a file of the user's, and never overwritten."""

from __future__ import annotations

import importlib.util
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fxsurgery.errors import SurgeryError
from fxsurgery.export.files import write_whole

TUTORIAL = "01_first_surgery.ipynb"


def command_for(file: Path | None, options: Sequence[str]) -> list[str]:
    """The command that starts JupyterLab. A notebook is made in this folder if need be."""
    if importlib.util.find_spec("jupyterlab") is None:
        raise SurgeryError('This needs JupyterLab. In a checkout run: pip install ".[lab]"')
    options = list(options)
    if file is None and (named := next(filter(_is_document, options), None)):
        file = Path(options.pop(options.index(named)))
    if file is None:
        notebook = _tutorial_copy()
    elif not file.is_file():
        raise SurgeryError(f"There is no file {file}. Leave it out to open the tutorial.")
    elif file.suffix.lower() == ".ipynb":
        notebook = file
    elif file.suffix.lower() == ".pt2":
        notebook = _notebook_on(file)
    else:
        raise SurgeryError(f"Cannot open {file}. Give a .pt2 file or a notebook.")
    return [sys.executable, "-m", "jupyterlab", str(notebook.resolve()), *options]


def _is_document(argument: str) -> bool:
    """Which of JupyterLab's options take a value is its own affair, so the name must tell."""
    return not argument.startswith("-") and argument.lower().endswith((".pt2", ".ipynb"))


def tutorial() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "notebooks" / TUTORIAL
    return installed if installed.exists() else package.parent / "notebooks" / TUTORIAL


def _tutorial_copy() -> Path:
    copy = Path(TUTORIAL)
    if not copy.exists():
        write_whole(copy, tutorial().read_bytes())
    return copy


def _notebook_on(model: Path) -> Path:
    opening = f"s = fxs.Surgery({str(model.resolve())!r})\n"
    numbered = (f"{model.stem}_{number}" for number in itertools.count(2))
    notebooks = (Path(f"{stem}.ipynb") for stem in itertools.chain([model.stem], numbered))
    notebook = next(each for each in notebooks if not each.exists() or _holds(each, opening))
    if not notebook.exists():
        source = ["import fxsurgery as fxs\n", "from fxsurgery import passes\n", "\n", opening, "s"]
        cell = {"cell_type": "code", "id": "open", "metadata": {}, "source": source}
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        document = {
            "cells": [{**cell, "execution_count": None, "outputs": [_first_look(model)]}],
            "metadata": {"kernelspec": kernel},
            "nbformat": 4,
            "nbformat_minor": 5,
        }
        write_whole(notebook, json.dumps(document, indent=1, ensure_ascii=False).encode())
    return notebook


def _first_look(model: Path) -> dict[str, Any]:
    """JupyterLab runs no cell unasked, so the cell comes with the picture that it will show."""
    from fxsurgery.capture.entries import capture_bundle
    from fxsurgery.view.picture.outline import Outline
    from fxsurgery.view.picture.still import still

    try:
        data = still({name: Outline.of(each) for name, each in capture_bundle(model).items()})
    except SurgeryError as error:  # A cell can still import the operators that the file lacks.
        data = {"text/plain": str(error)}
    if "text/html" in data:
        data["text/html"] = f"<p><b>Press Shift-Enter for the workbench.</b></p>{data['text/html']}"
    return {"output_type": "display_data", "metadata": {}, "data": data}


def _holds(notebook: Path, line: str) -> bool:
    spelled = json.dumps(line, ensure_ascii=False).encode()
    return notebook.is_file() and spelled in notebook.read_bytes()
