"""Matrix multiplication with fused epilogues."""
