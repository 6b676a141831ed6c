"""Run a rule or pass in another pass manager: torch.fx, ExecuTorch, Inductor, torch.compile."""

from fxsurgery.adapters.managers import compile_backend, edge_pass, fx_pass, inductor_pass

__all__ = ["compile_backend", "edge_pass", "fx_pass", "inductor_pass"]
