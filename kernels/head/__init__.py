"""The kernels of the output layer: a matmul that never stores its logits, and what surrounds it."""
