"""Kachel: a tiling language for tensor operators."""
