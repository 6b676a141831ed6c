"""Text to read or copy: the generated Python, a kernel, refusals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from torch.fx import Node

from fxsurgery.epilogue.printing import listing
from fxsurgery.ir import graphs
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Refusal
from fxsurgery.rewrite.match import alike

_LONGEST_COLOURED = 60_000  # Characters. The lexer takes about a second for four times that.
_REASONS_SHOWN = 30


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
        if (op := custom_op_of(node)) is not None:
            return op.name, listing(node) if "epilogue" in op.roles else op.kernel_source()
    return "This program calls no custom op. replace_with_triton and the fusions add them.", ""


def coloured(source: str) -> str:
    """Escaped HTML, or nothing for a text so long that it is better shown plain."""
    if len(source) > _LONGEST_COLOURED:
        return ""
    return highlight(source, PythonLexer(), HtmlFormatter(nowrap=True))


def reasons(refusals: Sequence[Refusal]) -> list[dict[str, Any]]:
    """Refusals that differ only in their nodes' numbers, told once, with the places of all."""
    index = {refusal: position for position, refusal in enumerate(refusals)}
    groups = alike(refusals)
    rest = len(groups) - _REASONS_SHOWN
    more = {"reason": f"And {rest} more reasons, in .refusals.", "module": "", "places": []}
    return [
        {
            "reason": group[0].reason,
            "module": group[0].module,
            "places": [index[refusal] for refusal in group if refusal.nodes],
        }
        for group in groups[:_REASONS_SHOWN]
    ] + ([more] if rest > 0 else [])
