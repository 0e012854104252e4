"""torchtitan's Llama, with its own loss and with ours, under its own tensor parallelism and FSDP on two ranks.

Its attention needs CUDA, so the model has no layers between its embedding and its last norm.
"""

import itertools
import os
from unittest import mock

import torch
from ranks import on_two_ranks
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss, MSELoss
from torchtitan.config import PrecisionConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.parallelism_context import ParallelismContext
from torchtitan.models.common.linear import ColumnParallelLinear
from torchtitan.models.llama3 import build_model_config

import crossent_triton as ct
from crossent_triton.integrations.torchtitan import FusedLoss

CLASSES, TOKENS = 2048, 32


def new_model(context, tied):
    torch.manual_seed(0)
    parallelism = ParallelismConfig(enable_sequence_parallel=context.enable_sequence_parallel)
    config = build_model_config("debugmodel", seq_len=TOKENS, parallelism=parallelism)
    config.enable_weight_tying = tied
    model = config.build()
    model.layers.clear()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    precision = PrecisionConfig(param_dtype="float32")
    options = {"local_compile": type(config.local_compile)(), "activation_remat": None, "dump_folder": ""}
    model.parallelize(parallelism_context=context, precision=precision, parallelism=parallelism, **options)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no sum with a factor
    return model


def steps(context, kind, tied, z_loss_weight):
    """The results of two micro-batches and of an evaluation, and this rank's part of every gradient."""
    model, results = new_model(context, tied), []
    inner = CrossEntropyLoss.Config(global_vocab_size=CLASSES, z_loss_weight=z_loss_weight)
    loss_of = kind.Config(loss_fn=inner).build()
    loss_of.set_lm_head(model.lm_head)
    model._skip_lm_head = True
    torch.manual_seed(1 if context.tp_enabled else 1 + torch.distributed.get_rank())
    for trains in (True, True, False):
        tokens, labels = torch.randint(CLASSES, (2, TOKENS))
        with context.activate_spmd(), torch.set_grad_enabled(trains):
            loss, metrics = loss_of(model(tokens), labels.masked_fill(labels % 4 == 0, -100), torch.tensor(50))
            if trains:
                loss.backward()
                gradients = [each.grad.to_local() for each in model.parameters()]
        results.append((loss.detach(), metrics))
    return results, gradients


def raises_type_error(call):
    try:
        call()
    except TypeError as error:
        return "FusedLoss" in str(error)


def main():
    layout = os.environ["LAYOUT"]  # one for each process, since torchtitan keeps the first meshes that it sees
    tp = 1 if layout == "fsdp" else 2
    sizes = {"dp_replicate": 1, "dp_shard": 2 // tp, "cp": 1, "tp": tp, "pp": 1, "ep": 1, "world_size": 2}
    context = ParallelismContext(**sizes, enable_sequence_parallel=layout == "sequence")
    for tied, z_loss_weight in itertools.product((False, True), (None, 0.01)):
        expected = steps(context, ChunkedLossWrapper, tied, z_loss_weight)
        assert all(each.any() for each in expected[1])
        with ct.watch() as seen:
            found = steps(context, FusedLoss, tied, z_loss_weight)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        assert seen.fused == 3
    assert raises_type_error(FusedLoss.Config(loss_fn=MSELoss.Config()).build)
    other = ColumnParallelLinear.Config(in_features=2, out_features=2).build()
    assert raises_type_error(lambda: FusedLoss.Config().build().set_lm_head(other))


with mock.patch("torchtitan.distributed.parallelism_context.device_type", "cpu"):
    on_two_ranks(main)
