"""Patch every language model type in the installed transformers: `python -m tests.hf.sweep [type ...]`."""

import collections
import os
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

from crossent_triton import hf

from .tiny_models import CAUSAL, MASKED, SEQ2SEQ, SPEECH, assert_same_step, inputs_for, step, tiny_model, watch_heads

KINDS = {
    "causal": (CAUSAL, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "encoder-decoder": (SEQ2SEQ, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "speech": (SPEECH, modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    "masked": (MASKED, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
LEAST_FUSED = 250
KNOWN_REASONS = {
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), "a draft model, which takes no labels"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "its decoder is built from another configuration than its own"),
}


def built(model_type, auto, keep_depth):
    model = tiny_model(model_type, auto, keep_depth)
    inputs = inputs_for(model)
    with torch.no_grad():
        model(**inputs)  # a few models rearrange themselves on their first call
    outputs, gradients = step(model, inputs)
    assert outputs.loss.isfinite() and all(each.isfinite().all() for each in gradients.values()), "not finite"
    return model, inputs, (outputs, gradients)


def check_token_stats(model, auto, inputs, logits):
    labels = inputs["labels"]
    if logits.shape[:-1] != labels.shape:  # as where an image's tokens come first
        return
    transformers.set_seed(1)
    stats = hf.token_stats(model, **inputs)
    is_causal = auto is CAUSAL or (auto is not MASKED and not model.config.is_encoder_decoder)
    is_causal = is_causal and model.config.model_type != "xlnet"  # which predicts the token that it is asked for
    target = F.pad(labels[:, 1:], (0, 1), value=-100) if is_causal else labels
    expected = -F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none").view_as(target)
    torch.testing.assert_close(stats.log_probs, expected, rtol=1e-4, atol=1e-4)


def verdict(model_type, auto):
    reasons = []
    for keep_depth in (False, True):  # some configurations list the kind of each layer
        try:
            model, inputs, expected = built(model_type, auto, keep_depth)
            break
        except Exception as error:
            reasons.append(repr(error))
    else:
        return "not built", KNOWN_REASONS.get(model_type, reasons[0])
    try:
        hf.patch(model)
    except hf.UnsupportedModelError as error:
        return "refused", str(error)
    with warnings.catch_warnings(record=True) as given, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always", hf.NotFusedWarning)
        heads = watch_heads(patch)
        try:
            actual = step(model, inputs)
            assert_same_step(actual, expected)
            fused = bool(heads) and actual[0].get("logits") == ()
            check_token_stats(model, auto, inputs, expected[0].logits)
        except Exception as error:
            return "WRONG", repr(error)
    reasons = [str(each.message) for each in given if each.category is hf.NotFusedWarning]
    if reasons:
        return "warned", reasons[0]
    return ("fused", "") if fused else ("WRONG", "neither fused nor warned of")


def main(chosen):
    os.environ["CROSSENT_BACKEND"] = "torch"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = {kind: collections.Counter() for kind in KINDS}
    for kind, (auto, model_types) in KINDS.items():
        for model_type in (each for each in model_types if not chosen or each in chosen or kind in chosen):
            outcome, detail = verdict(model_type, auto)
            counts[kind][outcome] += 1
            print(f"{kind:16} {model_type:28} {outcome:10} {' '.join(detail.split())[:200]}", flush=True)
    for kind, count in counts.items():
        print(f"transformers {transformers.__version__}, {kind}: {dict(count)}")
    total = sum(counts.values(), collections.Counter())
    return int(total["WRONG"] > 0 or (not chosen and total["fused"] < LEAST_FUSED))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
