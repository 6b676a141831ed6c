"""A wheel built from the sdist holds everything, and does the main job outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NOT_SOURCES = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")

MAIN_JOB = """
import sys
from pathlib import Path

import fxsurgery as fxs
from fxsurgery import demo, ops, passes
from fxsurgery.cli import lab

heavy = {"triton", "executorch", "anywidget", "ipywidgets", "typer"} & sys.modules.keys()
assert not heavy, heavy
s = fxs.Surgery(*demo.tiny_llama(1))
s.save("model.pt2")
for each in (passes.replace_with_triton, passes.quantize_fp8, passes.fuse_quant):
    assert s.apply(each).matches
s.verify(device="cpu").raise_if_failed(strict=True)
s.recipe.save("recipe.json")
assert "<svg" in s.save("report.html").read_text(encoding="utf-8")
assert fxs.Workbench(s)._repr_mimebundle_()
assert "triton.jit" in ops.attention.kernel_source()
import fxsurgery.kernels.attention.flash

ours = [module for name, module in sys.modules.items() if name.startswith("fxsurgery")]
for path in (lab.tutorial(), *filter(None, (module.__file__ for module in ours))):
    assert Path(path).is_file() and Path(path).is_relative_to(sys.argv[1]), path
"""


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the sdist and the wheel in ``dist``, and the wheel installed in ``site``."""
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("packaging")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=NOT_SOURCES)
    # With neither --sdist nor --wheel, the wheel is built from the sdist.
    run(sys.executable, "-m", "build", "--no-isolation", "-o", "dist", "source", cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    options = ("--no-index", "--no-deps", "--no-compile", "--target", "site")
    run(sys.executable, "-m", "pip", "install", *options, wheel, cwd=folder)
    return folder


def files_in(folder, pattern="**/*"):
    return {path.relative_to(folder).as_posix() for path in folder.glob(pattern) if path.is_file()}


def test_the_wheel_holds_every_file_and_no_other(folder):
    source = folder / "source"
    expected = {name for name in files_in(source / "fxsurgery") if not name.startswith("kernels/")}
    expected |= {f"kernels/{name}" for name in files_in(source / "kernels")}
    expected |= files_in(source, "notebooks/*.ipynb")
    assert {"py.typed", "kernels/attention/flash.py", "view/assets/main.js"} < expected
    assert files_in(folder / "site" / "fxsurgery") == expected
    top = {path.name for path in (folder / "site").iterdir() if path.suffix != ".dist-info"}
    assert top == {"bin", "fxsurgery", "fxsurgery_launcher.py"}


def test_the_sdist_needs_no_links(folder):
    (sdist,) = folder.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert all(member.isfile() or member.isdir() for member in archive)


def test_the_installed_package_does_the_main_job(folder, tmp_path):
    site = folder / "site"
    where = {"cwd": tmp_path, "PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    assert run(sys.executable, "-c", MAIN_JOB, site, **where) == ""
    line = "inspect model.pt2 --recipe recipe.json --by op"
    assert "fxsurgery.gated_quantize" in run(site / "bin" / "fxsurgery", *line.split(), **where)
