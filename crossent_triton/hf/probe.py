"""Learning from a model itself what lies between its head and its loss, and checking that we reproduce it."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from ..dtensor import any_among
from ..head_call import replaced
from .interception import Epilogue, Interception, attribute

TOKENS = 8
# Logits small enough to show the scale under any cap, and large enough to show the cap under any scale.
TINY, HUGE = 2.0**-24, 2.0**60


class UnsupportedModelError(ValueError):
    """`patch` cannot be sure of reproducing this model's loss, and has left the model as it was."""


@contextlib.contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    """Put back whatever a forward pass may change: modes, buffers, submodules (BigBird swaps some), random states."""
    attributes = [vars(module) for module in model.modules()]
    dictionaries = attributes + [value for each in attributes for value in each.values() if isinstance(value, dict)]
    contents = [dict(each) for each in dictionaries]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    states = random.getstate(), numpy.random.get_state()
    accelerators = {parameter.device for parameter in model.parameters() if parameter.device.type != "cpu"}
    device_type = next(iter(accelerators)).type if accelerators else "cuda"
    try:
        with torch.random.fork_rng([device.index for device in accelerators], device_type=device_type):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        for dictionary, content in zip(dictionaries, contents, strict=True):
            for key in dictionary.keys() - content.keys():
                del dictionary[key]
            dictionary.update(content)
        for buffer, values in buffers:
            buffer.data.copy_(values)  # through `.data`, which spares any graph that has saved it


def tiny_call(model: Any, training: bool, run: Callable[..., Any]) -> Any:
    """`run` on a few tokens. Each call draws the same random numbers, since each starts from the same state."""
    embedding = model.get_input_embeddings()
    device = next(embedding.parameters()).device
    # From the middle of the vocabulary: special tokens, such as an image's, lie at its ends.
    middle = min(getattr(embedding, "num_embeddings", 2**31), model.config.get_text_config().vocab_size) // 2
    ids = (middle - torch.arange(TOKENS, device=device) % max(middle, 1))[None]
    with undisturbed(model):
        model.train(training)
        return run(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, use_cache=False, return_dict=True)


def leaves_of(tensor: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from here would give a gradient."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        seen.add(node)
        waiting += [child for child, _ in node.next_functions if child is not None and child not in seen]
    return [node.variable for node in seen if hasattr(node, "variable")]


def observe(model: Any, training: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Make the head return logits of our choice, and see what reaches the loss function."""
    given, received = [], []

    def choose_logits(head: Any, inputs: Any, logits: Tensor) -> Tensor:
        values = torch.linspace(-60, 60, logits.numel(), device=logits.device)
        values[:2] = torch.tensor([TINY, HUGE])
        given.append(values.view(logits.shape).requires_grad_())
        return given[-1].clone()  # some models scale it in place

    def note_logits(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        received.append(logits)
        return logits.new_zeros(())

    hook = model.get_output_embeddings().register_forward_hook(choose_logits)
    with hook, replaced(model, "_loss_function", note_logits), torch.enable_grad():
        outputs = tiny_call(model, training, model.forward)
    if len(received) != 1:
        raise UnsupportedModelError("its forward does not compute the loss with one call of `self.loss_function`")
    if len(given) != 1:
        raise UnsupportedModelError(f"its forward calls the output layer {len(given)} times, not once")
    if received[0].shape != given[0].shape:
        raise UnsupportedModelError("it cuts or reshapes the logits between its head and its loss")
    if [leaf is given[0] for leaf in leaves_of(received[0]) if leaf is not bias] != [True]:
        raise UnsupportedModelError("its logits depend on more than its output layer")
    others = [each for name, each in outputs.items() if name != "logits" and isinstance(each, Tensor)]
    if any(leaf is given[0] for each in others for leaf in leaves_of(each)):
        raise UnsupportedModelError("it uses the logits for more than cross-entropy, such as a z-loss of its own")
    return given[0].detach().flatten(0, -2), received[0].detach().float().flatten(0, -2)


@contextlib.contextmanager
def holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    original, tensor.data = tensor.data, values
    try:
        yield
    finally:
        tensor.data = original


def check_fit(epilogue: Epilogue, given: Tensor, received: Tensor) -> None:
    scale, cap, _ = epilogue
    expected = given * scale if cap is None else torch.tanh(given * scale / cap) * cap
    if not (scale > 0 and (cap is None or cap > 0) and torch.allclose(received, expected, 1e-5, 1e-5 * scale)):
        raise UnsupportedModelError("what it does to the logits after its head is not a bias, a scale and a softcap")


def fit_epilogue(model: Any, training: bool, bias_name: str | None) -> Epilogue:
    bias = None if bias_name is None else attribute(model, bias_name)
    with contextlib.nullcontext() if bias is None else holding(bias, torch.zeros_like(bias)):
        given, received = observe(model, training, bias)
    scale, highest = received[0, 0].item() / TINY, received[0, 1].item()
    epilogue = Epilogue(scale, highest if highest < 1e-3 * scale * HUGE else None, bias_name)
    check_fit(epilogue, given, received)
    if bias is not None:
        with holding(bias, torch.linspace(-1, 1, bias.numel()).to(bias).view_as(bias)):
            given, received = observe(model, training, bias)
            check_fit(epilogue, given + bias.detach().flatten(), received)
    return epilogue


def find_epilogue(model: Any, training: bool) -> Epilogue:
    """Without a bias after the head if that fits, or else with any tensor that has a value for each class."""
    classes = model.config.get_text_config().vocab_size
    tensors = [*model.named_parameters(), *model.named_buffers()]
    try:
        return fit_epilogue(model, training, None)
    except UnsupportedModelError:
        for name in (name for name, tensor in tensors if tensor.numel() == classes and tensor.is_floating_point()):
            with contextlib.suppress(UnsupportedModelError):
                return fit_epilogue(model, training, name)
        raise


def check_loss(model: Any, epilogue: Epilogue, training: bool) -> None:
    interception = Interception(model, epilogue, True, {})
    with torch.no_grad():
        original = tiny_call(model, training, model.forward)
        patched = tiny_call(model, training, lambda **inputs: interception.run(model.forward, **inputs))
    # The model rounds its logits after each step of its epilogue, and we do not.
    weight_dtypes = [each.dtype for each in model.get_output_embeddings().parameters() if each.is_floating_point()]
    rounding = max(torch.finfo(dtype).eps for dtype in (original.logits.dtype, *weight_dtypes))
    tolerance = 1e-4 + 4 * rounding * original.logits.abs().max().item()
    if not abs(patched.loss.item() - original.loss.item()) <= tolerance:
        raise UnsupportedModelError(
            f"its loss on a test input is {original.loss.item()}, and ours {patched.loss.item()}"
        )


def learn_epilogue(model: Any, in_eval_too: bool) -> Epilogue:
    parameters = list(model.parameters())
    if any(parameter.is_meta for parameter in parameters):
        raise UnsupportedModelError("it has parameters on the meta device: patch it once its weights are loaded")
    if any_among(*parameters) or any(hasattr(each, "ds_id") or hasattr(each, "_fsdp_flattened") for each in parameters):
        raise UnsupportedModelError(
            "it is already sharded: patch it before FSDP, ZeRO or tensor parallelism is applied"
        )
    if getattr(model.config, "is_encoder_decoder", False) or model.loss_function is not ForCausalLMLoss:
        raise UnsupportedModelError("its loss function is not transformers' causal language model loss")
    if model.get_output_embeddings() is None:
        raise UnsupportedModelError("`get_output_embeddings()` finds no output layer")
    try:
        epilogues = set()
        for training in (True, False) if in_eval_too else (True,):
            epilogues.add(epilogue := find_epilogue(model, training))
            check_loss(model, epilogue, training)
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"it failed on a test input of {TOKENS} tokens: {error!r}") from error
    if len(epilogues) > 1:
        raise UnsupportedModelError("it treats its logits differently in eval mode: patch it without loss_only_eval")
    return epilogue
