"""The Hopper GEMM, in CuTeDSL."""
