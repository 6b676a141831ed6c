"""Write a failure as a script that needs neither the model nor the surgery."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.custom_op import is_built_in_call
from fxsurgery.ir.interpreter import runnable
from fxsurgery.ir.printer import Printer, comment
from fxsurgery.ir.shims import OpOverload, trace_as_run
from fxsurgery.rewrite.step import Site, Step
from fxsurgery.runtime import running
from fxsurgery.verify import calls
from fxsurgery.verify.compare import HUGE, Distance
from fxsurgery.verify.finding import Fault
from fxsurgery.verify.float64 import Float64, widened
from fxsurgery.verify.judge import Trial
from fxsurgery.verify.probes import NAN, Draw, Probe
from fxsurgery.verify.sides import Side, Sides, whole_site
from fxsurgery.verify.visitor import Visitor

_SCRIPT = """\
#!/usr/bin/env python
# Shows one failure that fxsurgery found. It raises for as long as the fault is there.
{about}

from pathlib import Path

{imports}

aten, device = torch.ops.aten, torch.device({device!r})
DATA = torch.load(Path(__file__).with_name({data!r}), map_location=device)


{functions}

def run(function):
    torch.manual_seed(0)
    return function(*DATA[function.__name__])[{output}]


def numbers(value):
    value = torch.as_tensor(value)
    return (torch.view_as_real(value) if value.is_complex() else value).double()


with torch.no_grad():
    expected = run({expected})
    given = [x for x in DATA[{actual!r}] if isinstance(x, torch.Tensor)]
    saved = [numbers(x).clone() for x in given]
    actual, usual = run({actual}), run({usual})
for now, was in zip(given, saved):
    assert numbers(now).allclose(was, 0, 0, equal_nan=True), "an input was overwritten"
assert actual.shape == usual.shape, f"the shape is {{actual.shape}}, not {{usual.shape}}"
assert actual.dtype == usual.dtype, f"the dtype is {{actual.dtype}}, not {{usual.dtype}}"
if actual.dtype == torch.int64:
    lost = (actual != usual) & (actual.double() == usual.double())
    assert not lost.any(), "an integer is off by digits that float64 does not hold"

actual, expected, usual = numbers(actual), numbers(expected), numbers(usual)
ordinary = (actual.abs() < {huge}) & (expected.abs() < {huge})
misplaced = ~ordinary & ~actual.isclose(expected, 0.01, equal_nan=True)
misplaced &= ~actual.isclose(usual, 0.01, equal_nan=True){lenient}
assert not misplaced.any(), f"NaN or infinity is misplaced at {{misplaced.nonzero()[0].tolist()}}"

errors = (actual - expected).where(ordinary, 0.0)
relative = (errors.norm() / expected[ordinary].norm().clamp(min=1e-300)).item()
print(f"relative L2 error {{relative:.2e}}, largest {{errors.abs().max():.2e}}")
assert relative <= {limit.l2:.6e}, "the relative error is over {limit.l2:.1e}"
assert errors.abs().max() <= {limit.worst:.6e}, "the largest error is over {limit.worst:.1e}"
"""
_ONE_ELEMENT = """\
stray = errors.flatten()[{stray.flat}].abs()
assert stray <= {stray.allowed:.6e}, f"element {stray.flat} is off by {{stray:.1e}}"
"""


@dataclass(frozen=True)
class Origin:
    """How to get a site's values again. They are not kept, or memory would grow with depth."""

    step: Step
    inputs: Inputs
    device: torch.device
    probe: Probe | None = None
    draw: Draw = list
    state: calls.State = field(default_factory=dict)
    fault: Fault | None = None
    site: Site | None = None  # The step's own, where the verdict names one rank's.


def write_script(origin: Origin, site: Site | None, about: str, path: Path) -> Path:
    assert origin.fault is not None
    if path.suffix != ".py" or not path.parent.is_dir():
        raise SurgeryError(f"Cannot write {path}: name a .py file in a folder that exists.")
    fault, device = origin.fault, origin.device
    with running.measuring_on(device):
        sides, values = _failing_values(site, origin)
        if fault.question == "function":
            usual = expected = "old_in_float64"
            actual, parts = (
                "new_in_float64",
                {expected: sides.old, "new_in_float64": sides.unfolded},
            )
        else:
            expected = "old" if fault.limit == Distance() else "old_in_float64"
            usual, actual, parts = "old", "new", {"old": sides.old, expected: sides.old}
            parts["new"] = sides.new
        code = _Code(device)
        for name, side in parts.items():
            code.add_side(name, side, values if "float64" in name else sides.in_own_dtypes(values))

    data = path.with_name(f"{path.stem}.data.pt")
    lenient = origin.probe not in (None, NAN) or fault.question == "function"
    text = _SCRIPT.format(
        about="\n".join(f"# {line}".rstrip() for line in ["", *about.splitlines()]),
        imports="\n".join(sorted(code.imports, key=lambda line: (line[0] != "i", line))),
        data=data.name,
        device=device.type,
        functions="\n\n".join(code.functions),
        output=fault.output,
        expected=expected,
        actual=actual,
        usual=usual,
        huge=HUGE,
        lenient=" & expected.isfinite() & usual.isfinite()" if lenient else "",
        limit=fault.limit or Distance(torch.inf, torch.inf),
    )
    text += _ONE_ELEMENT.format(stray=fault.stray) if fault.stray else ""
    try:
        torch.save(code.data, data)
        path.write_text(text, encoding="utf-8")
    except (OSError, RuntimeError) as error:
        raise SurgeryError(f"Cannot write {path} ({error}). Choose another folder.") from error
    return path


def _failing_values(site: Site | None, origin: Origin) -> tuple[Sides, list[Any]]:
    step, device = origin.step, origin.device
    site = site or whole_site(step)
    assert site is not None
    seen: list[tuple[Sides, list[Any]]] = []

    def visit(sides: Sides, values: list[Any], taken: bool) -> None:
        values = origin.draw(values)
        # The body of a loop is visited more than once.
        if not seen or Trial(sides, values, device, origin.probe).judge().fault:
            seen.append((sides, values))

    with running.same_random_state(device):
        arguments = calls.arguments_for(step.before, origin.inputs, origin.state, device)
        Visitor([Sides(step, site)], device, visit).reach(arguments)
    return seen[-1]


class _Code:
    """Graphs as Python functions, with what they import and the tensors that they read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.functions: list[str] = []
        self.imports = {"import torch", "from math import inf"}
        self.data: dict[str, Any] = {}

    def add_side(self, name: str, side: Side, values: list[Any]) -> None:
        given = list(running.on_device(side.arguments(values), self._device))
        self.data[name] = [x.detach() if isinstance(x, Tensor) else x for x in given]
        graph_module = side.graph_module
        if name.endswith("float64"):
            wide = Float64(self._device)
            graph_module = trace_as_run(lambda *a: widened(wide.run(side.graph_module, a)), given)
            graph_module.graph.eliminate_dead_code()
        self._add_graph(name, graph_module)

    def _add_graph(self, name: str, source: GraphModule) -> None:
        graph_module, printer = runnable(source, self._device), Printer(self._device)
        for node in graphs.all_nodes(graph_module):
            if node.op == "get_attr" and isinstance(held := graphs.attribute(node), Tensor):
                self.data[key := f"constant_{len(self.data)}"] = held
                printer.bind(node, f"DATA[{key!r}]")
            op = nodes.operator_of(node)
            if is_built_in_call(node):
                self.imports.add("import fxsurgery.ops")
            elif isinstance(op, OpOverload) and op.namespace not in ("aten", "prims"):
                self.imports.add(comment(f"Import here the module that defines torch.ops.{op}."))
        self.functions.append("\n".join([*printer.function(name, graph_module.graph), ""]))
        self.imports.update(f"import {module}" for module in printer.modules)
