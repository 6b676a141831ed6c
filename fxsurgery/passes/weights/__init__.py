"""Weight-only quantisation: the grids, the products that it applies to, and calibration."""
