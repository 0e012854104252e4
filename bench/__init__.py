"""Benchmarks. Start with `python -m bench`."""

import os

import torch

# Triton reads this variable once, so it has to be set before anything imports Triton.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
