"""Graph in, plan out: select kernels, fuse, schedule and lay out memory. No device is known here by name."""
