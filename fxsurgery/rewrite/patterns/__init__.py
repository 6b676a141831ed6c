"""Plain PyTorch functions as patterns, and their matcher."""
