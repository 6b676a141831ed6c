"""Check each rewritten site, and the whole program, against float64."""
