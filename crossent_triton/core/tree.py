"""Applying a function to the tensors, or other leaves, inside nested arguments and results."""

from collections.abc import Callable
from typing import cast


def map_leaves[Leaf, Tree](
    kind: type[Leaf] | tuple[type[Leaf], ...], function: Callable[[Leaf], object], tree: Tree
) -> Tree:
    """A copy of `tree` with `function(leaf)` in place of each instance of `kind`.

    It looks inside named tuples and plain tuples, lists and dicts, and returns anything else as it is. PyTorch's pytree
    would also rebuild every class that a library has registered with it, such as the outputs of transformers.
    """
    if isinstance(tree, kind):
        return cast(Tree, function(tree))
    if isinstance(tree, dict) and type(tree) is dict:
        return cast(Tree, {key: map_leaves(kind, function, each) for key, each in tree.items()})
    if isinstance(tree, (tuple, list)) and (type(tree) in (tuple, list) or is_named_tuple(tree)):
        items = [map_leaves(kind, function, each) for each in tree]
        return cast(Tree, type(tree)(*items) if is_named_tuple(tree) else type(tree)(items))
    return tree


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")
