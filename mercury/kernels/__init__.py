"""Fused operations. Each has a PyTorch reference, and a kernel in C, in Triton or in both."""
