"""The kernels of the output layer's epilogue route: a matmul that never stores its logits, and what surrounds it.

In the order of a step: `labels.py` finds each label's logit, `matmul.py` and `epilogue.py` make the exponentials and
their sums, `guard.py` merges those and repairs rows that overflowed, and `factors.py` turns the stored exponentials
into the gradient. `product.py` has the matmul that the first three share, and `launch.py` is the host's side.
"""
