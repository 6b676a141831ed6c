"""Every built-in pass, in an order in which each finds work."""

from fxsurgery import passes

_ORDER = (
    *("cleanup", "decompose_sdpa", "fuse_sdpa", "simplify_attention", "fuse_rope"),
    *("fuse_rms_norm", "merge_linears", "replace_with_triton", "quantize_fp8", "fuse_quant"),
    "fuse_epilogue",
)


def apply_every_pass(s, *, without=()):
    known = [name for name in _ORDER if name in passes.BUILTIN]
    for name in dict.fromkeys([*known, *passes.BUILTIN]):
        if name not in without:
            s.apply(passes.BUILTIN[name])
    return s


def apply_each_pass_alone(s):
    """Yield with each pass applied in turn, if it rewrote anything."""
    for each in passes.BUILTIN.values():
        if s.apply(each).sites:
            yield each
        s.undo()
