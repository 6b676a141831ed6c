"""The rules of ``fuse_decode``."""
