"""The generated source of an epilogue, for either backend."""

from __future__ import annotations

from torch.fx import Node

from fxsurgery.epilogue.cutedsl_printer import print_cutedsl
from fxsurgery.epilogue.expression import Epilogue, EpilogueError, Generated
from fxsurgery.epilogue.text import parse
from fxsurgery.epilogue.triton_printer import print_triton
from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import by_role

PRINTERS = {"triton": print_triton, "cutedsl": print_cutedsl}


def generate(epilogue: Node | Epilogue | str, backend: str = "triton") -> Generated:
    """Print an epilogue, its text, or that of a ``linear_epilogue`` node. Needs no GPU."""
    if not isinstance(backend, str) or backend not in PRINTERS:
        raise EpilogueError(f"backend is {backend!r}; use one of {', '.join(PRINTERS)}.")
    if isinstance(epilogue, Node):
        if "epilogue" not in by_role(epilogue):
            raise EpilogueError(
                f"{epilogue.name} is no call of linear_epilogue. Apply passes.fuse_epilogue, "
                "and give one of the nodes that it makes."
            )
        epilogue = by_role(epilogue)["epilogue"]
    return PRINTERS[backend](epilogue if isinstance(epilogue, Epilogue) else parse(str(epilogue)))


def listing(node: Node) -> str:
    """The source of each backend that a node with an epilogue may run, to be read."""
    chosen = nodes.arguments(node).get("backend", "triton")
    backends = [chosen] if chosen in PRINTERS else list(PRINTERS)
    return "\n\n".join(f'# backend="{name}"\n{generate(node, name).source}' for name in backends)
