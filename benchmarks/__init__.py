"""Training-step benchmarks of Hotloop against PyTorch, `torch.compile` and JAX."""
