"""Kernels that work along the last axis: norms, gates, quantisers and RoPE."""
