"""Hands tensors to the native modules and the matrix products. No autograd, and no checks."""
