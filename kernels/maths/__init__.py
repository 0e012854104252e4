"""The formulas of the losses, free of any memory layout. Every kernel that scores logits is built from them.

Logits become `Statistics` in `accumulation.py`, those merge in `statistics.py`, and `objective.py` turns them into
losses and gradients. Two arguments appear throughout: `stats` is an `arguments.Statistics`, and `FEATURES` is a
`features.Features`, whose flags are known at compile time, so a branch on one costs nothing.
"""
