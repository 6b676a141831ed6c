"""One adapter for each pass manager. Each keeps a record of its runs."""

from __future__ import annotations

import importlib
import itertools
import logging
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from fxsurgery.adapters import compiler
from fxsurgery.adapters.fingerprint import fingerprint
from fxsurgery.capture import lifting
from fxsurgery.capture.modules import from_exported
from fxsurgery.errors import SurgeryError
from fxsurgery.ir import compiler_shims, edge, graphs, nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.dialect import ATEN, Dialect
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.rewrite import search
from fxsurgery.rewrite.applying import applied, in_stages, together
from fxsurgery.rewrite.match import Found, Match, counted
from fxsurgery.rewrite.passes import Pass, as_pass
from fxsurgery.rewrite.rewriting import leaving_out_failures, spliced

_logger = logging.getLogger("fxsurgery.adapters")
Folder = str | os.PathLike[str] | None
_RUNS_REMEMBERED = 1000


@dataclass(frozen=True)
class Run:
    """What an adapter did to one graph. It holds text only, so no graph is kept alive."""

    matches: int
    refusals: tuple[str, ...]
    seconds: float


class Adapter:
    """What all adapters have: ``runs``, the latest last, and ``matches``, their total."""

    def __init__(self, action: Any, dump: Folder = None) -> None:
        self._action = as_pass(action)
        self.runs: deque[Run] = deque(maxlen=_RUNS_REMEMBERED)
        self.matches = 0
        self.__name__ = self._action.name  # Pass managers and torch.compile log it.
        self._dump = None if dump is None else Path(dump)
        try:
            if self._dump is not None:
                self._dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SurgeryError(
                f"Cannot dump graphs into {dump}: {error.strerror}. Name a folder to write to."
            ) from error

    def __repr__(self) -> str:
        sites, seen = counted(self.matches, "site", "sites"), len(self.runs)
        return f"<{self._action!r}: {sites} rewritten in {counted(seen, 'graph', 'graphs')}>"

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # Compilers copy their settings, and the counts would go with the copy.

    @tracing_lock()
    def _in_place(self, graph_module: GraphModule, dialect: Dialect) -> bool:
        def on_a_copy(matches: Sequence[Match]) -> None:
            copies: dict[fx.Node, fx.Node] = {}
            if matches:
                copy = graphs.copy_graph_module(graph_module, copies=copies)
                spliced(copy, matches, copies=copies)

        def apply_once(rules: Pass) -> tuple[Found, int]:
            found = search.search(rules, search.scopes(graph_module, dialect))
            _, found = leaving_out_failures(on_a_copy, found)  # A failure would leave half a graph.
            edited = spliced(graph_module, found.matches)
            for path, nested in graphs.nested_graphs(graph_module):
                if path in edited:
                    nested.recompile()
            searches.append(found)
            return found, len(graph_module.graph.nodes)

        searches: list[Found] = []
        with self._recording(graph_module) as record:
            in_stages(self._action, apply_once)
            record(together(searches), graph_module)
        return any(searches)

    @contextmanager
    def _recording(self, before: GraphModule) -> Iterator[Callable[[Found, GraphModule], None]]:
        path = self._dump and self._dump_before(self._dump, before)
        start = time.perf_counter()

        def record(found: Found, after: GraphModule) -> None:
            run = Run(len(found), tuple(map(repr, found.refusals)), time.perf_counter() - start)
            self.runs.append(run)
            self.matches += run.matches
            message = "%s: %d rewritten, %d refused, %.1f ms"
            _logger.info(message, self.__name__, run.matches, len(run.refusals), run.seconds * 1e3)
            for refusal in found.refusals:
                # A rule whose own code fails would otherwise just seem never to match.
                _logger.log(logging.WARNING if refusal.error else logging.DEBUG, "%r", refusal)
            if path is not None:
                after_path = path.with_name(path.name.removesuffix("before.py") + "after.py")
                after_path.write_text(_source(after), encoding="utf-8")

        yield record

    def _dump_before(self, folder: Path, graph_module: GraphModule) -> Path:
        """Claim the first free number, which other adapters and processes may want too."""
        stem = re.sub(r"\W", "_", self.__name__)[:80]
        for index in itertools.count():
            path = folder / f"{stem}.{index}.before.py"
            with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
                file.write(_source(graph_module))
                break
        return path


def _source(graph_module: GraphModule) -> str:
    return str(graph_module.print_readable(print_output=False))


class _FxPass(Adapter, PassBase):
    def call(self, graph_module: GraphModule) -> PassResult:
        _require_metadata(graph_module)
        dialect = edge.dialect() if edge.holds_edge_ops(graph_module) else ATEN
        return PassResult(graph_module, self._in_place(graph_module, dialect))


def fx_pass(action: Any, *, dump: Folder = None) -> Any:
    """A ``torch.fx`` ``PassBase`` that edits a graph of ATen or edge operators in place.

    With ``dump``, each graph's code is written to that folder before and after.
    """
    return _FxPass(action, dump)


def _require_metadata(graph_module: Any) -> None:
    advice = "Make the graph with torch.export, make_fx or GraphBuilder, or open it in Surgery."
    if not isinstance(graph_module, GraphModule):
        raise SurgeryError(f"A {type(graph_module).__name__} is not a GraphModule. {advice}")
    modes = set()
    for node in graph_module.graph.nodes:
        value = nodes.value_of(node)
        if node.op.startswith("call") and node.users and value is None:
            raise SurgeryError(f"Rules need meta['val'], and {node.name} has none. {advice}")
        if isinstance(value, torch.Tensor):
            modes.add(getattr(value, "fake_mode", None))
    # make_fx on real tensors leaves each value in a fake mode of its own.
    if None in modes or (len(modes) > 1 and lifting.is_flat(graph_module)):
        lifting.refresh_metadata(graph_module)


class _EdgePass(Adapter):
    def __init__(self, action: Any, config: Any, dump: Folder) -> None:
        super().__init__(action, dump)
        self._config = config or edge.exir().EdgeCompileConfig()

    def call(self, given: ExportedProgram | GraphModule) -> Any:
        # `transform` promises a new program but hands its passes the old one's graph.
        if isinstance(given, GraphModule):
            copy = graphs.copy_graph_module(given, lazy=False)
            changed = self._in_place(copy, edge.dialect(self._config))
            return PassResult(copy if changed else given, changed)
        program = from_exported(given, edge_config=self._config)
        with self._recording(program.graph_module) as record:
            step = applied(self._action, Bundle([program]))
            found, after = Found(step.name, step.matches, step.refusals), step.after
            record(found, after.graph_module)
        result = importlib.import_module("executorch.exir.pass_base").ExportedProgramPassResult
        return result(after.exported() if found else given, bool(found))


def edge_pass(action: Any, *, compile_config: Any = None, dump: Folder = None) -> Any:
    """A pass for ExecuTorch's ``transform`` and ``to_edge_transform_and_lower``.

    Give the ``compile_config`` of the program, if it is not the default one.
    """
    edge.exir()
    passes = importlib.import_module("executorch.exir.pass_base")
    # Where ExecuTorch can hand a pass the whole program, rules may read and add weights.
    base = getattr(passes, "ExportedProgramPassBase", PassBase)
    return type("EdgePass", (_EdgePass, base), {})(action, compile_config, dump)


class _InductorPass(Adapter):
    def __init__(self, action: Any, dump: Folder = None, owner: Adapter | None = None) -> None:
        super().__init__(action, dump)
        self._owner = owner or self  # A backend keeps one record, whichever stage does the work.
        compiler_shims.inductor_pass_class().register(_InductorPass)

    def __call__(self, graph: fx.Graph) -> None:
        assert graph.owning_module is not None
        self._owner._in_place(graph.owning_module, compiler.inductor_dialect())

    def uuid(self) -> str | None:
        return fingerprint(self._action)


def inductor_pass(action: Any, *, dump: Folder = None) -> Any:
    """A pass for Inductor's ``post_grad_custom_pre_pass`` or ``post_grad_custom_post_pass``.

    Its ``uuid()`` follows the rules' code, options and what they read, so the cache stays valid.
    """
    return _InductorPass(action, dump)


class _CompileBackend(Adapter):
    def __init__(self, action: Any, then: str, dump: Folder) -> None:
        super().__init__(action, dump)
        self._then = then

    def __call__(self, graph_module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        traced, late = compiler.traced_to_aten(graph_module, inputs), None
        if traced is None:
            late = _InductorPass(self._action, owner=self)
        elif self._in_place(traced, ATEN):
            graph_module = traced
        if self._then == "inductor":
            return compiler.with_inductor(graph_module, inputs, late, **settings)
        return compiler.without_code_generation(graph_module, inputs, late)


def compile_backend(
    action: Any, *, then: Literal["inductor", "eager"] = "inductor", dump: Folder = None
) -> Any:
    """A backend for ``torch.compile`` that applies the rules and ``then`` compiles or just runs.

    Rules see the operators that ``Surgery`` shows, such as ``linear`` and SDPA. A graph with
    mutating custom ops, autocast, control flow or a stopped gradient is lowered first.
    """
    if then not in ("inductor", "eager"):
        raise SurgeryError(f"then={then!r} is unknown. Choose 'inductor' or 'eager'.")
    return _CompileBackend(action, then, dump)
