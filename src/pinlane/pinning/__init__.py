"""Pinning arrays and nests: by copying, in place, through DLPack, and in torch's own methods."""
