"""A decoder's layer as a few launches, for one token in each of up to 16 rows."""

from __future__ import annotations

from fxsurgery.passes.decode import attention, linears
from fxsurgery.rewrite import Rule, make_pass


@make_pass
def fuse_decode() -> list[list[Rule]]:
    """Fuse norms, projections, RoPE, cache writes and attention for up to 16 rows of one token."""
    return [
        [attention.one_query],
        [attention.append_and_attend],
        [linears.norm_after_its_sum, linears.norm_of_few_rows],
        [linears.few_rows],
        [linears.norm_into_products],
    ]
