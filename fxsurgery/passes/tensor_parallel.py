"""Split a model's layers among the processes of a job."""

from __future__ import annotations

from typing import NoReturn

from fxsurgery.errors import RuleError
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.collectives import Share
from fxsurgery.parallel import job, splitting
from fxsurgery.rewrite import Cursor, Rule, Step, make_pass, refuse, rule
from fxsurgery.rewrite.match import Found
from fxsurgery.rewrite.passes import WholeModelPass


@rule(root=["linear", "addmm", "mm", "matmul"])
def split_block(at: Cursor) -> NoReturn:
    """Layers split by columns, all that follows from them, and the collective that joins them."""
    refuse("a split concerns the whole model. Use s.apply(passes.tensor_parallel(...)) on its own")


class _TensorParallel(WholeModelPass):
    def search(self, bundle: Bundle) -> list[Found]:
        return splitting.search(bundle, self.options["ranks"], split_block)

    def parts_for(self, bundle: Bundle) -> list[Step]:
        ranks = self.options["ranks"]
        return splitting.parts(bundle, Share(job.own_rank() % ranks, ranks), split_block)


@_TensorParallel.like
@make_pass
def tensor_parallel(ranks: int = 1) -> list[Rule]:
    """Split attention by heads, MLPs and experts by columns and rows, and the head, among ranks.

    The result is this process's share: rank 0's outside a job.
    """
    if type(ranks) is not int or ranks < 1:
        raise RuleError(f"ranks is the number of processes, 1 or more, not {ranks!r:.50}.")
    return [split_block]
