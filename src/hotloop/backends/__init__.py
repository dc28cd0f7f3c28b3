"""Devices: the buffers and kernels of each, and the disk cache below them."""
