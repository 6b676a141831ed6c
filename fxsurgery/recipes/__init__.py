"""Histories as data, and back."""
