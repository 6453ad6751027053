"""Arenas and copies on NVIDIA GPUs, through the driver. Only this package imports cuda-bindings."""
