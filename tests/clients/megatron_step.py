"""Megatron's `GPTModel`, with our `output_processor` and without, on two ranks.

Its attention needs CUDA, so this goes from the embedding straight to `_postprocess`. Where Megatron asks for the
current GPU, it is told the CPU, and its streams are stand-ins.
"""

import contextlib
import itertools
import unittest
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from ranks import on_two_ranks

import crossent_triton as ct
from crossent_triton.integrations.megatron import output_processor

CLASSES, POSITIONS, BATCH = 128, 8, 3


def new_model(ranks, tied, sequence_parallel):
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=1, hidden_size=16, num_attention_heads=2, tensor_model_parallel_size=ranks, hidden_dropout=0.0,
        use_cpu_initialization=True, init_method_std=0.3,
    )  # fmt: skip
    options = {"share_embeddings_and_output_weights": tied, "position_embedding_type": "none"}
    model = GPTModel(config, get_gpt_layer_local_spec(), CLASSES, POSITIONS, **options)
    model.decoder.requires_grad_(False)
    if sequence_parallel:  # which the layers that are left out would refuse without Transformer Engine
        model.output_layer.sequence_parallel, model.output_layer.allreduce_dgrad = True, False
    return model


def step(ranks, tied, sequence_parallel, processor, into_main_grad):
    """The losses, and every `main_grad` after two micro-batches and the reduction over data-parallel ranks."""
    model, losses = new_model(ranks, tied, sequence_parallel), []
    model.output_layer.gradient_accumulation_fusion = into_main_grad  # Megatron's own would need a CUDA extension
    options = DistributedDataParallelConfig(overlap_grad_reduce=True, grad_reduce_in_fp32=True)
    wrapped = DistributedDataParallel(model.config, options, model)
    torch.manual_seed(1 + parallel_state.get_data_parallel_rank())
    for context in (wrapped.no_sync, contextlib.nullcontext):
        ids, labels = torch.randint(CLASSES, (2, BATCH, POSITIONS))
        mask = (labels % 4 > 0).float()
        with context():
            hidden = model.embedding.word_embeddings(ids).transpose(0, 1).contiguous().sin()
            if sequence_parallel:
                hidden = scatter_to_sequence_parallel_region(hidden)
            loss = model._postprocess(
                hidden, ids, None, labels, None, None, None, loss_mask=mask, output_processor=processor
            )
            (loss * mask).sum().backward()
        losses.append(loss.detach() * mask)
    wrapped.finish_grad_sync()
    assert not into_main_grad or any(getattr(each, "grad_added_to_main_grad", False) for each in model.parameters())
    return losses, [each.main_grad.clone() for each in model.parameters() if each.requires_grad]


def check_hooks():
    """DDP's `overlap_param_gather` relies on a hook before the layer. One after it would change the logits."""
    model, calls, labels = new_model(1, False, False), [], torch.randint(CLASSES, (BATCH, POSITIONS))
    arguments = torch.randn(POSITIONS, BATCH, 16), labels, None, labels, None, None, None
    model.output_layer.register_forward_pre_hook(lambda *unused: calls.append("before"))
    model._postprocess(*arguments, output_processor=output_processor)
    assert calls == ["before"]
    model.output_layer.register_forward_hook(lambda layer, input, output: (output[0] * 2, None))
    with unittest.TestCase().assertRaisesRegex(TypeError, "has a hook on its output"):
        model._postprocess(*arguments, output_processor=output_processor)


def main():
    for ranks in (2, 1):  # tensor parallelism, and then data parallelism
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=ranks)
        for tied, sequence_parallel in itertools.product((False, True), (False, True)[:ranks]):
            expected = step(ranks, tied, sequence_parallel, None, into_main_grad=False)
            assert all(each.any() for each in expected[1])
            for into_main_grad in (False, True):
                with ct.watch() as seen:
                    found = step(ranks, tied, sequence_parallel, output_processor, into_main_grad)
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
                assert seen.fused == 2
        if ranks == 1:
            check_hooks()
        parallel_state.destroy_model_parallel()


with mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", current_stream=mock.MagicMock()):
    on_two_ranks(main)
