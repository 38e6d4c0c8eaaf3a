"""Builds the native modules with CMake. docs/install.md describes the switches."""

import os

from setuptools import setup

if os.environ.get("REJECT_OPS_NATIVE", "on") == "off":
    setup()
else:
    setup(
        cmake_source_dir="csrc",
        cmake_args=[f"-DREJECT_OPS_CUDA={os.environ.get('REJECT_OPS_CUDA', 'auto')}"],
    )
