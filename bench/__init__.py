"""Benchmarks. Start with `python -m bench`."""

import os

import torch

# Before anything imports Triton, which reads this once.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
