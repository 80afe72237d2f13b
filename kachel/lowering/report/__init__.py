"""Reads a `Plan` off the kernels that the passes leave."""
