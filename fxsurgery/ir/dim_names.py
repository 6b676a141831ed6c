"""The names of ``Dim``s, which a ``.pt2`` file keeps only as custom metadata of its graph."""

from __future__ import annotations

from torch.fx import GraphModule

from fxsurgery.ir import shims

_KEY = "fxsurgery_dim_names"


def store(graph_module: GraphModule) -> None:
    if names := shims.dim_names(shims.fake_mode_of(graph_module.graph).shape_env):
        graph_module.meta["custom"] = {**graph_module.meta.get("custom", {}), _KEY: names}


def restore(graph_module: GraphModule) -> None:
    """Anyone may have written the file, so only plain names are taken."""
    custom = graph_module.meta.get("custom")
    stored = custom.get(_KEY) if isinstance(custom, dict) else None
    if isinstance(stored, dict) and (env := shims.fake_mode_of(graph_module.graph).shape_env):
        names = {k: v for k, v in stored.items() if isinstance(v, str) and v.isidentifier()}
        shims.set_dim_names(env, names)
