"""Whether our kernels can run at all on a GPU."""

from __future__ import annotations

import torch

from fxsurgery.errors import first_line
from fxsurgery.ops.gating import gated


def triton_problem(device: torch.device) -> str:
    """Why Triton is of no use here, or nothing. It may import, and yet lack a C compiler."""
    try:
        x = torch.ones(1, 16, device=device)
        gated(x, x, "silu")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"Triton does not work here: {first_line(error.__cause__ or error)}"
    return ""
