"""Lazy logits: a real `Tensor` that is computed only if an operation needs its values.

Each operation on one goes to `tensor.py`, and has one of three outcomes:

1. It stays lazy, if a rule in `transform.py` can express it: a slice of the tokens, a cast, a scale.
2. It is fused, if `uses.py` can compute it from the head: a cross-entropy, a gather, an argmax.
3. Otherwise `source.py` builds the logits, and repeats on them the operations that stayed lazy.

`fusing.py` has the public functions, and `layers.py` reads a module as a head.
"""
