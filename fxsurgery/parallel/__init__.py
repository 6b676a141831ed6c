"""Tensor parallelism: plan a split, build a rank's program, and keep a job's ranks in step."""
