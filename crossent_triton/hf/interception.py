"""One call of a model, with its head and its loss function taken over for the duration."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..functional import cross_entropy
from ..head_call import has_hooks, inside_call, is_plain_linear, replaced
from ..linear.functional import linear_cross_entropy, shifted


class Epilogue(NamedTuple):
    """What a model does between its head and its loss, as `linear_cross_entropy` spells it."""

    logit_scale: float = 1.0
    softcap: float | None = None
    bias: str | None = None  # the name of a parameter or buffer that the model adds first

    def of(self, logit: float) -> float:
        logit *= self.logit_scale
        return logit if self.softcap is None else self.softcap * math.tanh(logit / self.softcap)

    def witnesses(self) -> tuple[float, float]:
        """One logit that shows the scale, and one that shows the cap."""
        return 0.01 / self.logit_scale, 1e4 / self.logit_scale


def attribute(model: nn.Module, name: str) -> Tensor:
    return operator.attrgetter(name)(model)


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
        """Stand-in logits of three classes: the two witnesses, and a NaN to spoil any other use of them."""
        if self.hidden is not None:
            raise RuntimeError("the model called its head twice, which it did not when probed: use hf.unpatch(model)")
        self.hidden = hidden
        if self.epilogue.bias is not None:  # adding it would widen them to every class, so they are one number
            return torch.full((1,) * hidden.dim(), math.nan, device=hidden.device)
        logits = torch.full((*hidden.shape[:-1], 3), math.nan, dtype=torch.float32, device=hidden.device)
        logits[..., 0], logits[..., 1] = self.epilogue.witnesses()
        return logits

    def check_stand_in(self, logits: Tensor, tokens: torch.Size) -> None:
        """That the model still does to its logits what it did when probed. The host does not wait for the answer."""
        message = "the model treats its logits differently than when it was patched: call hf.patch again"
        if logits.shape != (*tokens, 3):
            raise RuntimeError(message)
        low, high = (logits[..., i] / self.epilogue.of(logit) - 1 for i, logit in enumerate(self.epilogue.witnesses()))
        torch._assert_async((low.abs() + high.abs() < 0.01).all(), message)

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
        if self.epilogue.bias is None:
            self.check_stand_in(logits, tokens)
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
