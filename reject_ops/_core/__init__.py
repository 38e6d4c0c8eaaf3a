"""Plain PyTorch: what a call means, and its checks. It imports no other layer."""
