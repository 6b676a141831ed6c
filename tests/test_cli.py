"""The commands. Most run in this process, since a new one spends seconds importing PyTorch."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from typer.testing import CliRunner

import fxsurgery as fxs
from fxsurgery import demo, passes
from fxsurgery.cli import commands, lab
from fxsurgery.cli.app import app
from tests.support import count, family_surgery, hugging_face

ROOT = Path(__file__).parent.parent
RULES = """
import torch, torch.nn.functional as F
import fxsurgery as fxs
from fxsurgery.passes import cleanup

print("noise")

@fxs.rule(pattern=lambda x: F.silu(x))
def right(x):
    return x * torch.sigmoid(x)

@fxs.rule(pattern=lambda x: F.silu(x), name="wrong")
def another_name(x):
    return x * torch.sigmoid(1.1 * x)

def to_tanh(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.silu.default):
        node.target = torch.ops.aten.tanh.default
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    s = fxs.Surgery(*demo.tiny_llama(1, torch.float32))
    return s.save(tmp_path_factory.mktemp("cli") / "llama.pt2").read_bytes()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("llama.pt2").write_bytes(saved)
    fxs.Surgery(lambda x: F.silu(x), (torch.randn(4, 8),)).save("silu.pt2")
    Path("rules.py").write_text(RULES)
    fxs.Recipe([{"pass": "fuse_rope", "sites": 4}]).save("rope.json")


def run(line, code=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def data(line, code=0):
    document = json.loads(run(f"{line} --json", code).stdout, parse_constant=pytest.fail)
    assert document["ok"] is (code == 0)
    return document


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_a_recipe_made_on_2_layers_replays_on_16_and_verifies():
    s = family_surgery("Llama")
    s.apply(passes.decompose_sdpa, at=s.find(passes.decompose_sdpa)[1])
    s.apply(passes.replace_with_triton)
    s.apply(passes.quantize_fp8(skip=["lm_head", "*.self_attn"]))
    s.apply(passes.fuse_quant, within="*.mlp")
    s.recipe.save("r.json")
    fxs.Surgery(*hugging_face("Llama", layers=16)).save("deep.pt2")

    line = "apply deep.pt2 --recipe r.json -o out.pt2 --verify --strict --device cpu --json"
    done = subprocess.run(
        [sys.executable, "-m", "fxsurgery", *line.split()],
        env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    result = json.loads(done.stdout)
    assert [step["sites"] for step in result["steps"]] == [1, 15 + 16, 3 * 16, 2 * 16]
    verdicts = result["verification"]["verdicts"]
    assert [verdict["status"] for verdict in verdicts] == ["passed"] * 112
    assert verdicts[0]["module"] == "model.layers.1.self_attn"
    assert count(fxs.Surgery("out.pt2"), "fxsurgery.gated_quantize") == 16


def test_inspect():
    text = run("inspect llama.pt2 -r rope.json --by op").stdout
    assert "fuse_rope: 2 sites rewritten" in text and "fxsurgery.rope" in text
    assert "inputs: input_ids i64[2, 32]\noutputs: f32[2, 32, 256]" in text
    found = data("inspect llama.pt2 --find --within layers.0.mlp")
    assert found["total"]["parameters"] == 3 * 128 * 384
    assert (found["matches"]["quantize_fp8"], found["matches"]["fuse_rope"]) == (3, 0)


def test_a_file_with_entries():
    Path("two.pt2").write_bytes((ROOT / "tests/fixtures/entries.format2.pt2").read_bytes())
    first, second = data("inspect two.pt2")["entries"]
    assert f"entry: {first} (--entry chooses" in run("inspect two.pt2").stdout
    assert data(f"inspect two.pt2 --entry {second}")["entry"] == second
    assert second in run("inspect two.pt2 --entry other", code=2).stderr
    assert f"Choose one with --entry {first}." in run("apply two.pt2 -o m.py", code=2).stderr
    run(f"apply two.pt2 -o one.pt2 --entry {second}")
    assert data("inspect one.pt2")["inputs"] == data(f"inspect two.pt2 --entry {second}")["inputs"]
    assert len(fxs.Surgery("one.pt2").entries) == 1
    pytest.importorskip("graphviz")
    run("draw two.pt2 -o two.dot")
    assert all(name in Path("two.dot").read_text(encoding="utf-8") for name in (first, second))


def test_draw_and_report():
    pytest.importorskip("graphviz")
    assert ".svg, .png or .dot" in run("draw silu.pt2 -o g.pdf", code=2).stderr
    run("verify silu.pt2 --rules rules.py -p wrong --report r.html", code=1)
    assert "not the same function" in Path("r.html").read_text(encoding="utf-8")
    assert data("draw llama.pt2 -o g.svg -p fuse_rope --expand *")["output"] == "g.svg"
    assert "rope" in Path("g.svg").read_text(encoding="utf-8")


def test_verify_tells_a_right_rule_from_a_wrong_one():
    assert "OK: 1 passed" in run("verify silu.pt2 --rules rules.py -p right").stdout
    failed = data("verify silu.pt2 --rules rules.py -p cleanup -p wrong", code=1)
    (verdict,) = failed["verification"]["verdicts"]
    assert (verdict["step"], verdict["rule"], verdict["status"]) == (1, "wrong", "failed")


def test_apply_takes_a_function_as_a_pass_and_options_for_the_file():
    run("apply silu.pt2 --rules rules.py -p to_tanh -o tanh.pt2")
    assert count(fxs.Surgery("tanh.pt2"), "tanh") == 1
    run("apply llama.pt2 -r rope.json --portable -o portable.pt2")
    assert count(fxs.Surgery("portable.pt2"), "fxsurgery.rope") == 0


def test_a_pass_of_the_rules_file_hides_its_built_in_namesake():
    Path("mine.py").write_text(
        "from fxsurgery import passes\nquantize_fp8 = passes.quantize_fp8(skip=['layers'])"
    )
    (step,) = data("inspect llama.pt2 --rules mine.py -p quantize_fp8")["steps"]
    assert step["sites"] == 1


def test_recipes_replay_in_the_order_given():
    fxs.Recipe([{"pass": "cleanup"}]).save("clean.json")
    steps = data("inspect llama.pt2 -p fuse_rms_norm -r rope.json -r clean.json")["steps"]
    assert [step["name"] for step in steps] == ["fuse_rope", "cleanup", "fuse_rms_norm"]


def test_a_rules_file_that_exits_does_not_pass_for_success():
    Path("exits.py").write_text("raise SystemExit(0)")
    assert "could not be run" in run("verify silu.pt2 --rules exits.py -p cleanup", code=2).stderr


def test_a_child_process_cannot_spoil_the_json(capfd):
    Path("loud.py").write_text("import os; os.system('echo building')")
    data("inspect silu.pt2 --rules loud.py")
    assert capfd.readouterr() == ("", "building\n")


def test_a_file_that_fails_its_check_exits_with_1(monkeypatch):
    monkeypatch.setattr("fxsurgery.export.checking._run_file", lambda *_, **__: [torch.ones(4, 8)])
    result = data("apply silu.pt2 -o out.pt2 --check", code=1)
    assert "The check of out.pt2 failed" in result["failed"][0]
    assert result["output"] is None and not Path("out.pt2").exists()


def test_the_json_keeps_its_keys():
    def has(value, keys):
        return set(keys.split()) <= value.keys()

    Path("never.py").write_text(
        "import fxsurgery as fxs\nnever = fxs.rule(root='*')(lambda at: fxs.refuse('no'))"
    )
    result = data(
        "apply silu.pt2 --rules rules.py --rules never.py -p never -p right --verify -o o.pt2"
    )
    step, report = result["steps"][0], result["verification"]
    assert has(result, "ok warnings model steps verification output")
    assert has(step, "name sites nodes_before nodes_after refusals")
    assert has(step["refusals"][0], "rule module reason")
    assert has(report, "ok summary device implementations verdicts outputs")
    assert has(report["verdicts"][0], "step rule module status reason error baseline")
    figures = "max_abs relative_l2 cosine noise_floor error top1 kl"
    assert has(report["outputs"][0], f"name inputs {figures}")
    result = data("inspect llama.pt2")
    assert has(result, "nodes inputs outputs total costs")
    assert has(result["costs"]["layers.0"], "ops parameters weight_bytes flops bytes")


def test_an_error_is_named_by_its_public_class(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("fxsurgery.view.picture.layout"), "MOST_BOXES", 1)
    assert data("draw silu.pt2 -o g.svg", code=2)["error"]["type"] == "SurgeryError"
    assert data("inspect none.pt2", code=2)["error"]["type"] == "CaptureError"


def test_apply_leaves_the_old_file_when_verification_fails():
    Path("out.pt2").write_text("old")
    result = run("apply silu.pt2 -o out.pt2 --rules rules.py -p wrong --verify", code=1)
    assert "out.pt2 was not written" in result.stdout
    assert Path("out.pt2").read_text() == "old"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("steps", ["-r rope.json", "-p fuse_rope"])
def test_a_pass_that_finds_nothing_warns_and_fails_only_when_strict(steps):
    assert "warning: " in run(f"verify silu.pt2 {steps}").stderr
    result = data(f"apply silu.pt2 {steps} -o out.pt2 --strict", code=1)
    assert len(result["warnings"]) == 1 and "rewrote nothing" in result["failed"][0]
    assert not Path("out.pt2").exists()


def test_verify_takes_inputs_from_a_file_and_strict_fails_an_unchecked_site():
    line = "verify silu.pt2 --rules rules.py -p right --inputs"
    save_file({"x": torch.zeros(4, 9)}, "wide.safetensors")
    assert "do not fit" in run(f"{line} wide.safetensors", code=2).stderr
    torch.save([(torch.ones(4, 8),), (torch.randn(4, 8),)], "two.pt")
    assert len(data(f"{line} two.pt")["verification"]["outputs"]) == 2

    fxs.Surgery(lambda x: F.silu(x), (torch.ones(0),)).save("empty.pt2")
    line = "verify empty.pt2 --rules rules.py -p right"
    assert data(line)["verification"]["verdicts"][0]["status"] == "unchecked"
    assert "unchecked, and --strict" in run(f"{line} --strict", code=1).stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect none.pt2", "Cannot read none.pt2"),
        ("inspect rope.json", "another kind of file"),
        ("inspect llama.pt2 --within layer.0", "Did you mean 'layers.0'"),
        ("inspect none.pt2 -r rules.py", "rules.py: This is not valid JSON"),
        ("inspect none.pt2 -p fuse_rop", "There is no pass 'fuse_rop'. Did you mean 'fuse_rope'"),
        ("inspect none.pt2 -p rihgt --rules rules.py", "Did you mean 'right'"),
        ("inspect none.pt2 -p F --rules rules.py", "Choose from: cleanup,"),
        ("inspect none.pt2 -p mine", "For one of your own, add --rules FILE.py."),
        ("apply none.pt2 -o r.html", "verify --report r.html"),
        ("draw none.pt2 -o none/g.svg", "there is no folder none"),
        ("inspect none.pt2 --rules none.py", "--rules none.py could not be run"),
        ("apply silu.pt2 -o silu.pt2 -p cleanup", "is an input"),
        ("apply silu.pt2 -o rules.py --rules rules.py", "is an input"),
        ("apply silu.pt2 -o x.py --verify --inputs x.safetensors", "is an input"),
        ("apply silu.pt2 -o out.pt2 --backend xnnpack", "no backend 'xnnpack'"),
        ("apply none.pt2 -o none/out.pt2", "there is no folder none"),
        ("apply none.pt2 -o out.gguf", "Cannot tell the format"),
        ("verify silu.pt2", "no steps to verify"),
        ("verify silu.pt2 -p cleanup --device gpu", "not a device"),
        ("verify silu.pt2 -p cleanup --inputs rules.py", "Cannot read inputs from rules.py"),
        ("verify silu.pt2 -p cleanup --report r.pt2", "name it r.html"),
        ("doctor --require executorh", "Did you mean 'executorch'"),
    ],
)
def test_bad_input_exits_with_2_and_changes_no_file(line, message):
    before = files()
    assert message in data(line, code=2)["error"]["message"]
    assert files() == before


def test_an_error_goes_to_standard_error_without_a_traceback():
    fxs.Recipe([{"own": "right"}]).save("own.json")
    result = run("verify none.pt2 -r own.json", code=2)
    assert result.stdout == "" and result.stderr.count("\n") == 1
    assert result.stderr.startswith("error: The recipe needs right") and "--rules" in result.stderr


def test_a_crash_is_not_taken_for_a_failed_check(monkeypatch):
    monkeypatch.setattr(commands, "inspect", lambda *_: 1 / 0)
    assert data("inspect silu.pt2", code=3)["error"]["type"] == "ZeroDivisionError"


def test_help_imports_no_torch():
    script = (
        "import atexit, sys, fxsurgery_launcher;"
        "atexit.register(lambda: print('torch' in sys.modules)); fxsurgery_launcher.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "apply", "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.startswith("Usage: fxsurgery apply") and done.stdout.endswith("False\n")


def test_doctor_tries_each_backend():
    pytest.importorskip("executorch")
    checks = data("doctor --require executorch --require xnnpack")["checks"]
    assert torch.__version__ in checks["torch"]["detail"]
    assert checks["gpu"]["works"] == checks["triton"]["works"] == torch.cuda.is_available()
    assert all(check["works"] or check["remedy"] for check in checks.values())


def test_doctor_says_how_to_get_what_is_missing(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    text = run("doctor --require executorch", code=1).stdout
    assert "executorch is not installed" in text and 'pip install ".[edge]"' in text


@pytest.mark.gpu
def test_doctor_runs_kernels_on_the_gpu():
    checks = data("doctor --require triton --require fp8")["checks"]
    assert torch.cuda.get_device_name() in checks["gpu"]["detail"]


@pytest.fixture
def opened(monkeypatch):
    """Runs ``lab``, and gives the arguments with which it starts JupyterLab."""
    pytest.importorskip("jupyterlab")
    started = []

    def execv(_, command):
        started.append(command)
        sys.exit(0)

    def arguments(line):
        run(line)
        assert started[-1][:3] == [sys.executable, "-m", "jupyterlab"]
        return [Path(started[-1][3]).name, *started[-1][4:]]

    monkeypatch.setattr(os, "execv", execv)
    return arguments


def test_lab_opens_a_copy_of_the_tutorial_and_keeps_its_edits(opened):
    assert opened("lab --no-browser --port 9") == [lab.TUTORIAL, "--no-browser", "--port", "9"]
    assert files()[lab.TUTORIAL] == (ROOT / "notebooks" / lab.TUTORIAL).read_bytes()
    Path(lab.TUTORIAL).write_text("edited")
    assert opened("lab") == opened(f"lab {lab.TUTORIAL}") == [lab.TUTORIAL]
    assert files()[lab.TUTORIAL] == b"edited"


def test_lab_writes_a_notebook_for_a_file_and_overwrites_none(opened):
    import nbformat

    name = "it's\"é"
    Path("silu.pt2").rename(f"{name}.pt2")
    Path(f"{name}.ipynb").write_text("another")
    assert opened(f"lab {name}.pt2") == opened(f"lab {name}.pt2") == [f"{name}_2.ipynb"]
    assert files()[f"{name}.ipynb"] == b"another"
    notebook, namespace = nbformat.read(f"{name}_2.ipynb", as_version=4), {}
    nbformat.validate(notebook)
    exec(notebook.cells[0].source, namespace)
    assert count(namespace["s"], "silu") == 1
    assert "no file none.pt2" in run("lab none.pt2", code=2).stderr


def test_lab_takes_options_before_the_file_and_shows_the_picture_at_once(opened):
    fxs.Surgery(torch.sin, (torch.randn(2),)).save("wave.pt2")
    options = ["--no-browser", "--port", "9"]
    assert opened("lab --no-browser --port 9 wave.pt2") == ["wave.ipynb", *options]
    (output,) = json.loads(files()["wave.ipynb"])["cells"][0]["outputs"]
    assert ">sin<" in output["data"]["image/svg+xml"]
    assert "Shift-Enter" in output["data"]["text/html"]


def test_lab_without_jupyterlab_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    assert 'pip install ".[lab]"' in run("lab", code=2).stderr
    assert lab.TUTORIAL not in files()


def test_a_budget_for_the_whole_model_decides():
    line = "verify llama.pt2 -p quantize_fp8"
    assert "the whole model keeps" in run(f"{line} --max-kl 1 --min-sqnr-db 5").stdout
    assert "max_kl is 0" in run(f"{line} --max-kl 0", 1).stdout
    line = "apply silu.pt2 --rules rules.py -p right -o out.pt2"
    assert "min_sqnr_db is 900" in run(f"{line} --verify --min-sqnr-db 900", 1).stdout
    assert not Path("out.pt2").exists()
    assert "add --verify" in run(f"{line} --max-kl 0", 2).output
    assert "0 or more" in data(f"{line} --verify --max-kl -1", 2)["error"]["message"]
