"""Models and files become programs."""
