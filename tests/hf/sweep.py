"""Patch every causal language model type in the installed transformers: `python -m tests.hf.sweep [type ...]`."""

import collections
import sys
import warnings

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from crossent_triton import hf

from .tiny_models import assert_same_step, batch, step, tiny_model

LEAST_FUSED = 130


def verdict(model_type):
    inputs = batch()
    for keep_depth in (False, True):  # some configurations list the kind of each layer
        try:
            model = tiny_model(model_type, keep_depth=keep_depth)
            step(model, inputs)  # a few models rearrange themselves on their first call
            expected = step(model, inputs)
            assert expected[0].loss.isfinite() and all(each.isfinite().all() for each in expected[1].values())
            break
        except Exception as error:
            reason = repr(error)
    else:
        return "not built", reason
    try:
        hf.patch(model)
    except hf.UnsupportedModelError as error:
        return "refused", str(error)
    try:
        actual = step(model, inputs)
        assert_same_step(actual, expected)
    except Exception as error:
        return "WRONG", repr(error)
    return "fused" if actual[0].logits is None else "real logits", str(model._crossent_patch.epilogue)


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome, detail = verdict(model_type)
        counts[outcome] += 1
        print(f"{model_type:28} {outcome:12} {detail[:150]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(counts["WRONG"] > 0 or (not model_types and counts["fused"] < LEAST_FUSED))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
