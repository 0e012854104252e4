"""One call of a model, with its head and its loss function taken over for the duration."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..functional import cross_entropy
from ..head_call import has_hooks, inside_call, replaced
from ..linear.functional import linear_cross_entropy, shifted

# Hooks from here move tensors between ranks, and leave the maths alone.
SHARDING_MODULES = ("torch.distributed.",)


class Epilogue(NamedTuple):
    """What a model does between its head and its loss, as `linear_cross_entropy` spells it."""

    logit_scale: float = 1.0
    softcap: float | None = None
    bias: str | None = None  # the name of a parameter or buffer that the model adds first


def attribute(model: nn.Module, name: str) -> Tensor:
    return operator.attrgetter(name)(model)


def is_plain_linear(head: nn.Module) -> bool:
    """Whether calling the head computes `F.linear` of its weight and bias and nothing else."""
    if type(head).forward is not nn.Linear.forward or "forward" in head.__dict__:
        return False
    hooks = [*head._forward_pre_hooks.values(), *head._forward_hooks.values()]
    if not all(getattr(getattr(hook, "func", hook), "__module__", "").startswith(SHARDING_MODULES) for hook in hooks):
        return False
    # Quantisers swap in tensor subclasses.
    return type(head.weight).__name__ in ("Parameter", "Tensor", "DTensor") and head.weight.is_floating_point()  # type: ignore[operator]


class Interception:
    """If `fused`, the head only notes its input, and the loss function calls it afterwards with the labels."""

    def __init__(self, model: Any, epilogue: Epilogue, fused: bool, options: dict[str, Any]) -> None:
        self.model, self.epilogue, self.options = model, epilogue, options
        self.head = model.get_output_embeddings()
        self.holds_head = fused and is_plain_linear(self.head)
        self.hidden: Tensor | None = None
        self.stand_in: Tensor | None = None
        # With hooks, the whole call is skipped: FSDP would otherwise gather the head twice.
        self.entry = "_call_impl" if has_hooks(self.head) else "forward"

    def note_hidden(self, hidden: Tensor) -> Tensor:
        """Stand-in logits with one class, for the model to scale and cap as it likes."""
        if self.hidden is not None:
            raise RuntimeError("the model called its head twice, which it did not when probed: use hf.unpatch(model)")
        self.hidden = hidden
        # Adding a bias would widen them to every class, so then they have one token too.
        shape = (*hidden.shape[:-1], 1) if self.epilogue.bias is None else (1,) * hidden.dim()
        return torch.zeros(shape, dtype=hidden.dtype, device=hidden.device)

    def loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        """Takes the arguments of transformers' `ForCausalLMLoss`."""
        target = (shifted(labels, ignore_index) if shift_labels is None else shift_labels).to(logits.device)
        tokens = (logits if self.hidden is None else self.hidden).shape[:-1]
        if target.numel() != math.prod(tokens):
            raise ValueError(f"labels of shape {list(target.shape)} do not fit logits for {list(tokens)} tokens")
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.reshape(())
        shared: dict[str, Any] = {"ignore_index": ignore_index, "normalizer": num_items_in_batch}
        self.stand_in = logits
        if self.hidden is None:
            return cross_entropy(logits.flatten(0, -2), target.flatten(), **shared)
        if logits.shape[:-1] != tokens and self.epilogue.bias is None:
            raise RuntimeError(
                "the model dropped tokens after its head, which it did not when probed: use hf.unpatch(model)"
            )
        target, (logit_scale, softcap, _) = target.reshape(tokens), self.epilogue

        def score(hidden: Tensor) -> Any:
            return linear_cross_entropy(
                hidden, self.head.weight, target, linear_bias=self.bias(), logit_scale=logit_scale, softcap=softcap,
                **shared, **self.options,
            )  # fmt: skip

        self.release_head()
        return inside_call(self.head, self.hidden, score)

    def bias(self) -> Tensor | None:
        if self.epilogue.bias is None:
            return self.head.bias
        added = attribute(self.model, self.epilogue.bias).flatten().to(self.head.weight.dtype)
        return added if self.head.bias is None else added + self.head.bias

    def release_head(self) -> None:
        if self.holds_head:
            self.head.__dict__.pop(self.entry)
            self.holds_head = False

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.holds_head:
            self.head.__dict__[self.entry] = self.note_hidden
        try:
            with replaced(self.model, "_loss_function", self.loss):
                outputs = forward(*args, **kwargs)
        finally:
            self.release_head()
        if self.hidden is None:
            return outputs
        if self.stand_in is None:
            raise RuntimeError("the model did not call its loss function, as it did when probed: use hf.unpatch(model)")
        if isinstance(outputs, tuple):
            return tuple(None if each is self.stand_in else each for each in outputs)
        # Built anew, because an output's dictionary keeps a field that is set to None.
        return type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})
