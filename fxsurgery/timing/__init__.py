"""Time programs and their nodes."""
