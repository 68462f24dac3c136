"""Fused ops that are written in Rust. `torch_ops` has them for PyTorch, and `numpy_ops` for NumPy."""
