"""What each rank checks under DeepSpeed's ZeRO-3."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from crossent_triton import LinearCrossEntropyLoss, hf

from ..oracle import DEVICE
from .stack_checks import (
    LAZY_CASES,
    RATE,
    assert_same_gradient,
    batches,
    check,
    distilled_from,
    fused,
    granite,
    loss_of_logits,
    masked_loss,
    own_loss,
    patch,
    patch_lazily,
    shared_folder,
    stats_loss,
    with_lora,
)
from .tiny_models import BUDGET, CAUSAL, LENGTH, MASKED, MIXTURE_BUDGET, ROWS, no_logits, tiny_model

CONFIG = {
    "train_micro_batch_size_per_gpu": ROWS,
    "zero_allow_untested_optimizer": True,
    "gradient_clipping": 0.0,
    # Nothing stays gathered, and no bucket is as large as the logits.
    "zero_optimization": {
        "stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": 0, "stage3_prefetch_bucket_size": 0, "reduce_bucket_size": 50000,
    },
}  # fmt: skip


def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take minutes to compile; gloo serves
    return deepspeed


def check_zero(reference, model, loss=own_loss, reference_loss=own_loss, watch=fused):
    trainable = [each for each in model.parameters() if each.requires_grad]
    engine, *_ = deepspeed().initialize(model=model, optimizer=torch.optim.SGD(trainable, RATE), config=CONFIG)
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    for joint, mine in batches(dist.get_world_size(), dist.get_rank()):
        (expected := reference_loss(reference, **joint)).backward()
        with watch():
            actual = loss(engine, **mine)
            assert all(each.numel() == 0 for each in model.parameters() if each.ds_shape[0] >= 600)
            engine.backward(actual)
        total = actual.detach() / dist.get_world_size()
        dist.all_reduce(total)
        torch.testing.assert_close(total, expected.detach(), rtol=1e-4, atol=0)
        for (name, theirs), ours in zip(reference.named_parameters(), model.parameters(), strict=True):
            gradient = deepspeed().utils.safe_get_full_grad(ours) if ours.requires_grad else None
            assert_same_gradient(name, gradient, theirs.grad, 1e-4)
        engine.step()
        optimizer.step()
        optimizer.zero_grad()


@check
def zero3_after_patching():
    for tied, loss in ((False, own_loss), (True, own_loss), (False, stats_loss)):
        check_zero(granite(tie_word_embeddings=tied), patch(granite(tie_word_embeddings=tied)), loss)


@check
def zero3_with_lora_on_the_head():
    for options in ({"target_modules": ["lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}):
        check_zero(with_lora(granite(), **options), patch(with_lora(granite(), **options)))


@check
def zero3_masked_model():
    for family in ("xlm-roberta", "esm"):  # ESM's bias belongs to the module around its head
        model = tiny_model(family, MASKED, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        if family == "esm":
            model.esm.contact_head.requires_grad_(False)
        check_zero(copy.deepcopy(model), patch(model), masked_loss, masked_loss)


class WithLossModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(600, 64)
        self.loss = LinearCrossEntropyLoss(64, 600, bias=True, shift=True, max_workspace_bytes=1.2 * BUDGET)

    def forward(self, input_ids, labels, num_items_in_batch, attention_mask):
        return self.loss(self.embedding(input_ids), labels, normalizer=num_items_in_batch)


@check
def zero3_loss_module():
    def loss(model, **inputs):
        return model(**inputs)

    torch.manual_seed(0)
    model = WithLossModule().to(DEVICE)
    check_zero(copy.deepcopy(model), model, loss, loss, lambda: no_logits(ROWS * LENGTH))


def loaded_under_zero3(*models):
    """The models, sharded as they load, and what keeps transformers in that mode for as long as it lives."""
    from transformers.integrations import HfDeepSpeedConfig

    folders = [shared_folder(model) for model in models]
    deepspeed()
    mode = HfDeepSpeedConfig(CONFIG)
    loaded = [CAUSAL.from_pretrained(folder).train() for folder in folders]
    assert all(model.lm_head.weight.numel() == 0 for model in loaded)
    return mode, *loaded


@check
def zero3_from_loading():
    reference = granite()
    _mode, model = loaded_under_zero3(reference)
    check_zero(reference, patch(model))


@check
def zero3_with_trl():
    from trl.trainer.utils import add_fused_lm_head

    reference = granite()
    _mode, model = loaded_under_zero3(reference)
    add_fused_lm_head(model)
    hf.patch_trl(max_workspace_bytes=BUDGET)
    check_zero(reference, model, lambda model, **inputs: model(**inputs, fused_lm_head=True).loss)
    hf.unpatch_trl()


@check
def zero3_divergence():
    reference, teacher = granite(), tiny_model("gemma2", vocab_size=600, tie_word_embeddings=False)
    _mode, model, sharded = loaded_under_zero3(reference, teacher)
    sharded, *_ = deepspeed().initialize(model=sharded, config=CONFIG)
    check_zero(reference, patch(model, MIXTURE_BUDGET), distilled_from(sharded), distilled_from(teacher))


@check
def zero3_lazy():
    for (prepare, loss, watch), tied in zip(LAZY_CASES, (False, True, False), strict=True):
        check_zero(granite(tie_word_embeddings=tied), prepare(granite(tie_word_embeddings=tied)), loss, watch=watch)


@check
def lazy_with_deepspeeds_accumulation_and_step():
    """Without `engine.backward`, DeepSpeed divides the gradient of the model's output by the accumulated steps."""
    config = CONFIG | {"gradient_accumulation_steps": 2}
    _, mine = next(batches(dist.get_world_size(), dist.get_rank()))
    gradients = []
    for model in (granite(), patch_lazily(granite())):
        engine, *_ = deepspeed().initialize(
            model=model, optimizer=torch.optim.SGD(model.parameters(), RATE), config=config
        )
        for _ in range(2):
            with torch.no_grad():
                logits = engine(mine["input_ids"]).logits
            loss_of_logits(engine, **mine).backward()
            gradients.append(deepspeed().utils.safe_get_full_grad(model.lm_head.weight).clone())
            engine.step()
    assert_same_gradient("lm_head", gradients[3], gradients[1], 1e-4)
    with pytest.raises(RuntimeError, match="their head has changed since"):
        logits.argmax(-1)
