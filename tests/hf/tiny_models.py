"""A transformers model of any type, shrunk to a size that a test can train, and one step of it."""

import contextlib

import torch
import transformers
from torch.profiler import ProfilerActivity, profile
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from crossent_triton.hf import trl_seam
from crossent_triton.lazy import recipe
from crossent_triton.linear.functional import score_head

from ..oracle import DEVICE
from .tiny_configs import VOCABULARY, tiny_config

CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
SEQ2SEQ, SPEECH = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForSpeechSeq2Seq
# Enough tokens that their logits outweigh any other tensor of a tiny model, and a budget far below that.
ROWS, LENGTH, BUDGET = 64, 16, 2**20
MIXTURE_BUDGET = 1.3 * BUDGET  # it keeps the most numbers for each token
SOUNDS = {"whisper": (80, 32), "seamless_m4t": (32, 160), "seamless_m4t_v2": (32, 160), "cohere_asr_v2": (32, 128)}


def tiny_model(model_type, auto=CAUSAL, keep_depth=False, **overrides):
    kind = CONFIG_MAPPING[model_type]
    roles = {name: True for name in ("is_decoder", "causal") if auto is CAUSAL and hasattr(kind, name)}
    config = tiny_config(kind, keep_depth, **{**roles, **overrides})
    if auto in (SEQ2SEQ, SPEECH) and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 1
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in auto.from_config(config).parameters()) > 3e7:
            raise MemoryError("still large")
    config.use_cache = False
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).to(DEVICE).train()
    head = model.get_output_embeddings()
    if head is not None:
        with torch.no_grad():
            for parameter in head.parameters():
                parameter.normal_(std=0.5)  # logits that reach 10, and a bias that is not zero
    for name, buffer in model.named_buffers():
        if name.endswith("logits_bias"):
            buffer.normal_()
    return model


def batch(rows=2, length=9):
    ids = torch.randint(10, 90, (rows, length), device=DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(ids % 4 == 0, -100)}


def inputs_for(model, rows=2, length=9):
    """With labels unlike the input: a model that does not shift them would have next to no loss or gradient."""
    inputs, config = {**batch(rows, length), "labels": batch(rows, length)["labels"]}, model.config
    if config.model_type == "git":
        size = config.vision_config.image_size
        return {**inputs, "pixel_values": torch.randn(rows, 3, size, size, device=DEVICE)}
    if not config.is_encoder_decoder or model.main_input_name == "input_ids":
        return inputs
    shape = (4000,) if model.main_input_name == "input_values" else SOUNDS.get(config.model_type, (32, 80))
    return {model.main_input_name: torch.randn(rows, *shape, device=DEVICE), "labels": inputs["labels"]}


def watch_heads(monkeypatch):
    """A list that gets the `Head` of each call that the Hugging Face layer makes of the linear functions."""
    heads = []

    def watched(head, *args, **kwargs):
        heads.append(head)
        return score_head(head, *args, **kwargs)

    for module in (recipe, trl_seam):
        monkeypatch.setattr(module, "score_head", watched)
    return heads


@contextlib.contextmanager
def no_logits(tokens, classes=VOCABULARY):
    """Fails if a tensor as large as the logits is allocated, even at two bytes each."""
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (DEVICE == "cuda")
    with profile(activities=activities, profile_memory=True) as profiled:
        yield
    sizes = [event.nbytes() for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert 0 < max(sizes) < 2 * tokens * classes, f"{max(sizes)} bytes were allocated at once"


def step(model, inputs, call=None, **extra):
    """The outputs, and the gradients by name."""
    transformers.set_seed(1)
    model.zero_grad()
    outputs = (model if call is None else call)(**inputs, **extra)
    outputs.loss.backward()
    return outputs, {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def assert_same_step(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual[0].loss, expected[0].loss, rtol=tolerance / 10, atol=tolerance / 10)
    assert actual[1].keys() == expected[1].keys()
    largest = max(each.norm() for each in expected[1].values())
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).norm() <= tolerance * (gradient.norm() + 0.01 * largest), name


def assert_fused_step(model, inputs, expected, tolerance=1e-4):
    with no_logits(inputs["labels"].numel()):
        actual = step(model, inputs)
    assert actual[0].logits is None
    assert_same_step(actual, expected, tolerance)
    return actual
