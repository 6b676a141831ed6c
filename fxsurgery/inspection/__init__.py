"""Selections, summaries, diffs, cuts and the graph builder."""
