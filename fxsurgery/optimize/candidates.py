"""What ``optimize`` tries, in order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fxsurgery import passes
from fxsurgery.rewrite import Pass


class Candidate(NamedTuple):
    """Passes that are judged together. One that merely swaps a kernel must win to stay.

    One that replaces weights goes to all entries or to none, so that there is one copy of each.
    ``by_kind`` has each kind and shape of site of our kernels timed on its own first. The entries
    in ``may_slow`` are not held to their times. With ``all_or_none`` it is tried only if each pass
    finds a site.
    """

    passes: tuple[Pass, ...]
    must_gain: bool = False
    replaces_weights: bool = False
    by_kind: bool = False
    may_slow: frozenset[str] = frozenset()
    all_or_none: bool = False


# The place of the search within a budget. Before merging, so that it copies no wide weight.
PRECISIONS = Candidate((), must_gain=True, replaces_weights=True)


def candidates(lossy: bool, has_budget: bool = False) -> Iterator[Candidate]:
    kernels = dict.fromkeys(rule.name for rule in passes.replace_with_triton.rules)
    others = [name for name in kernels if name != "attention"]
    bands = passes.simplify_attention.with_rules("band_and_padding")
    # An unused copy of the attention weights would keep attention from fusing.
    drop_dead_code = passes.cleanup.with_rules("drop_dead_code")
    yield Candidate((drop_dead_code, passes.fuse_sdpa, passes.simplify_attention))
    yield Candidate((passes.fold_batch_norm,), replaces_weights=True)
    # cuDNN adds a folded bias in a launch of its own, so folding may pay only with epilogues.
    epilogues = passes.fuse_epilogue(convolutions=True)
    of_convolutions = epilogues.with_rules(
        "convolution_epilogue", "patch_epilogue", "window_epilogue"
    )
    folding = passes.fold_batch_norm, of_convolutions
    yield Candidate(folding, replaces_weights=True, by_kind=True, all_or_none=True)
    yield Candidate((passes.fuse_experts,), must_gain=True)
    yield Candidate((passes.fuse_rms_norm,))
    yield Candidate((passes.fuse_layer_norm,))
    yield Candidate((passes.fuse_rope,))
    yield Candidate((passes.replace_with_triton(only=others),))
    if has_budget:
        yield PRECISIONS
    yield Candidate((passes.merge_linears,), replaces_weights=True)
    yield Candidate(
        (passes.replace_with_triton(only="attention"), bands), must_gain=True, by_kind=True
    )
    yield Candidate((passes.fuse_quant,))
    if lossy and not has_budget:
        yield Candidate(
            (passes.quantize_fp8, passes.fuse_quant), must_gain=True, replaces_weights=True
        )
    yield Candidate((passes.fuse_decode,), must_gain=True)
    yield Candidate((passes.fuse_rope(together=True),), must_gain=True)
    yield Candidate((epilogues,), must_gain=True, by_kind=True)
    yield Candidate((passes.cleanup,))
