"""Source text to read or copy: the generated Python, a kernel, the history."""

from __future__ import annotations

from collections.abc import Sequence

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from torch.fx import Node

from fxsurgery.epilogue.printing import listing
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.program import Program
from fxsurgery.ops import linear_epilogue
from fxsurgery.ops.custom_op import custom_op_for
from fxsurgery.rewrite import Step

_LONGEST_COLOURED = 60_000  # Characters. The lexer takes about a second for four times that.


def generated_python(program: Program) -> str:
    parts = []
    for path, nested in graphs.nested_graphs(program.graph_module):
        source = nested.graph.python_code("self").src.strip()
        # Each line ends by freeing what it read last, which only gets in a reader's way.
        lines = [_without_frees(line) for line in source.splitlines()]
        parts.append("\n".join([f"# {path}", *lines] if path else lines))
    return "\n\n\n".join(parts)


def _without_frees(line: str) -> str:
    statement, separator, frees = line.rpartition(";  ")
    return statement if separator and frees.endswith("= None") else line


def kernel_source(program: Program, selected: Node | None) -> tuple[str, str]:
    """The name and kernel of the selected custom op, or else of the program's first."""
    for node in ([selected] if selected else []) + list(program.names):
        if (op := custom_op_for(nodes.operator_of(node))) is not None:
            return op.name, listing(node) if op is linear_epilogue else op.kernel_source()
    return "This program calls no custom op. replace_with_triton and the fusions add them.", ""


def script(steps: Sequence[Step]) -> str:
    """The calls that make the steps again, on a fresh ``s``."""
    head = ["from fxsurgery import passes"]
    if any("torch." in step.code for step in steps):
        head.insert(0, "import torch")
    return "\n".join([*head, "", *(step.code for step in steps)]) + "\n"


def coloured(source: str) -> str:
    """Escaped HTML, or nothing for a text so long that it is better shown plain."""
    if len(source) > _LONGEST_COLOURED:
        return ""
    return highlight(source, PythonLexer(), HtmlFormatter(nowrap=True))
