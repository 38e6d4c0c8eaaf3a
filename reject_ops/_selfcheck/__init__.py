"""What `python -m reject_ops` runs."""
