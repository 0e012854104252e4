"""The kernels that read rows of logits from memory, for their statistics and their gradient.

`launch.py` is the entry. Long rows go to `wide.py`, where several programs share a row, and short ones to `narrow.py`,
where several rows share a program. `docs/kernel.md` has the design, and defines the terms.
"""
