"""For Megatron-Core: `model(..., output_processor=crossent_triton.integrations.megatron.output_processor)`."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, gather_from_sequence_parallel_region
from torch import Tensor

from ..core.torch_internals import zeros_without_memory
from ..linear.functional import linear_cross_entropy
from ..parallel.head_call import why_output_is_needed
from ..parallel.overrides import overriding


class WithPlaceholder(torch.autograd.Function):
    """Returns the hidden states, and gives the weight a gradient of zeros once the real one is in its `main_grad`.

    Megatron's DDP starts to reduce a bucket from a hook on each parameter, which runs only if a gradient arrives.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return hidden

    @staticmethod
    def backward(ctx: Any, dhidden: Tensor) -> tuple[Tensor, Tensor]:
        ctx.weight.grad_added_to_main_grad = True
        return dhidden, zeros_without_memory(ctx.weight)


def main_grad_of(layer: Any, weight: Any) -> Tensor | None:
    """Only if Megatron's own layer would add into it too, since DDP then drops what else autograd gives the weight."""
    buffer = getattr(weight, "main_grad", None)
    is_fused = layer.gradient_accumulation_fusion and hasattr(weight, "grad_added_to_main_grad")
    suits = buffer is not None and buffer.dtype == torch.float32 and weight.dtype != torch.float16
    return buffer if is_fused and suits and weight.requires_grad and not hasattr(weight, "__fsdp_param__") else None


def output_processor(
    *,
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    labels: Tensor | None,
    loss_mask: Tensor | None,
    config: Any,
    scale_logits: Callable[[Tensor], Tensor],
    runtime_gather_output: bool | None,
    context: dict[str, Any] | None,
    **unused: object,
) -> Tensor:
    """What `GPTModel.forward` returns: each token's loss, as `[batch, positions]`, or without labels the logits.

    A token whose `loss_mask` is 0 costs no matmul, and has a loss of 0. `context`, which is the model's
    `output_processor_context`, may have options for `linear_cross_entropy`.
    """
    if labels is None:
        logits, _ = output_layer(hidden_states, weight=output_weight, runtime_gather_output=runtime_gather_output)
        return scale_logits(logits).transpose(0, 1).contiguous()
    check_layer(output_layer, config)
    target = labels if loss_mask is None else labels.masked_fill(loss_mask == 0, -100)
    options = {"logit_scale": config.mup_output_mult if config.use_mup else 1.0, **(context or {})}

    def forward(replaced: object, hidden: Tensor, weight: Tensor | None) -> Tensor:
        return losses_of(output_layer, hidden, output_layer.weight if weight is None else weight, target.t(), options)

    # The layer is still called, since DDP waits for its weight's all-gather in a hook before that.
    with overriding(output_layer, "forward", forward):
        return output_layer(hidden_states, weight=output_weight).t().contiguous()


def check_layer(layer: Any, config: Any) -> None:
    """Refuse an output layer that its weight and bias cannot stand for."""
    if config.defer_embedding_wgrad_compute:
        raise ValueError("this output_processor makes the head's gradient at once: unset defer_embedding_wgrad_compute")
    problem = why_output_is_needed(layer)
    if type(layer).forward is not ColumnParallelLinear.forward:
        problem = f"is a {type(layer).__name__}, not a ColumnParallelLinear"
    elif layer.gtp_remat_size > 1:
        problem = "gathers its weight itself, since gtp_remat_size is over 1"
    if problem:
        raise TypeError(f"this output_processor cannot stand for the model's output layer, which {problem}")


def losses_of(layer: Any, hidden: Tensor, weight: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
    group, main_grad = layer.tp_group, main_grad_of(layer, weight)
    if layer.sequence_parallel:  # whose backward is a reduce-scatter, and so the one sum over the ranks
        hidden = gather_from_sequence_parallel_region(hidden, group=group)
    if main_grad is not None:
        hidden = WithPlaceholder.apply(hidden, weight)
    return linear_cross_entropy(
        hidden,
        weight,
        target,
        linear_bias=layer.bias,
        reduction="none",
        process_group=group if group.size() > 1 else None,
        sum_input_grad=not layer.sequence_parallel,
        weight_grad=main_grad,
        **options,
    )
