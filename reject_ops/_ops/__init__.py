"""Checks a call, chooses its route, and joins that to autograd, compilers and other ranks."""
