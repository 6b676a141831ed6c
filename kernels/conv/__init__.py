"""Convolutions over channels-last images, with an epilogue."""
