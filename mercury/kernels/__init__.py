"""Fused operations. Each has a PyTorch reference, a tuned CPU path and a Triton kernel."""
