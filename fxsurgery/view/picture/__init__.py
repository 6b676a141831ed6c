"""Fold a program, lay it out and paint it."""
