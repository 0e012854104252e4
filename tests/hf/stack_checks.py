"""What each rank checks: sharded models, patched, take the steps of one unpatched process on the joint batch."""

import contextlib
import copy
import functools
import itertools
import os
import sys
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import crossent_triton as ct
from crossent_triton import hf
from crossent_triton.parallel.dtensor import whole

from ..oracle import DEVICE
from .tiny_models import BUDGET, CAUSAL, LENGTH, MASKED, MIXTURE_BUDGET, ROWS, batch, no_logits, tiny_model, watch_heads

RATE = 0.1


def check(function):
    """As the launcher wants it. The plain PyTorch path serves, since these are about the stacks."""

    @functools.wraps(function)
    def run():
        with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings():
            monkeypatch.setenv("CROSSENT_BACKEND", "torch")
            for name in ("RANK", "LOCAL_RANK"):
                monkeypatch.setenv(name, str(dist.get_rank()))
            monkeypatch.setenv("WORLD_SIZE", str(dist.get_world_size()))
            warnings.simplefilter("error", hf.NotFusedWarning)
            warnings.filterwarnings("error", ".*returned a view tensor")
            function()
        return "plain"

    return run


def patch(model, budget=BUDGET):
    return hf.patch(model, max_workspace_bytes=budget)


def granite(**options):
    return tiny_model("granite", vocab_size=600, **options)


def own_loss(model, **inputs):
    outputs = model(**inputs)
    return outputs.loss


def batches(replicas, replica):
    """The joint batch and this rank's part. In the second, the first replica has no token that counts."""
    for step in range(2):
        torch.manual_seed(step)
        joint = batch(ROWS * replicas, LENGTH)
        joint["labels"][: ROWS * (step == 1 and replicas > 1)] = -100
        count = (joint["labels"][:, 1:] != -100).sum()
        mine = {name: values.chunk(replicas)[replica] for name, values in joint.items()}
        yield {**joint, "num_items_in_batch": count}, {**mine, "num_items_in_batch": count / replicas}


def assert_same_gradient(name, actual, expected, tolerance):
    assert (actual is None) == (expected is None), name
    assert expected is None or (actual - expected).norm() <= tolerance * (expected.norm() + 1e-3), name


@contextlib.contextmanager
def fused():
    with pytest.MonkeyPatch.context() as monkeypatch, no_logits(ROWS * LENGTH):
        heads = watch_heads(monkeypatch)
        yield
    assert heads, "our linear function did not run"


def check_steps(reference, model, data_mesh=None, loss=own_loss, reference_loss=own_loss, tolerance=1e-4, watch=fused):
    replicas, replica = (1, 0) if data_mesh is None else (data_mesh.size(), data_mesh.get_local_rank())
    optimizers = [torch.optim.SGD(each.parameters(), lr=RATE, foreach=False) for each in (reference, model)]
    for joint, mine in batches(replicas, replica):
        (expected := reference_loss(reference, **joint)).backward()
        with watch():
            (actual := loss(model, **mine)).backward()
        total = actual.detach() / dist.get_world_size()
        dist.all_reduce(total)
        torch.testing.assert_close(total, expected.detach(), rtol=tolerance, atol=0)
        for (name, theirs), ours in zip(reference.named_parameters(), model.parameters(), strict=True):
            assert_same_gradient(name, whole(ours.grad), theirs.grad, tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def mesh_of(*shape, names=None):
    return init_device_mesh(DEVICE, shape or (dist.get_world_size(),), mesh_dim_names=names)


def fsdp(model, mesh, *units, **options):
    for unit in units:
        fully_shard([model.get_submodule(name) for name in unit.split()], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def shared_folder(model):
    folders = [tempfile.mkdtemp(dir=os.path.dirname(sys.argv[1]))]
    dist.broadcast_object_list(folders)
    model.save_pretrained(folders[0])
    dist.barrier()
    return folders[0]


def with_lora(model, **options):
    import peft

    torch.manual_seed(2)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))


def stats_loss(model, num_items_in_batch, **inputs):
    return -hf.token_stats(model, **inputs, entropy=True).log_probs.sum() / num_items_in_batch


@check
def ddp():
    for loss in (own_loss, stats_loss):
        model = granite(tie_word_embeddings=True)
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=loss is stats_loss)
        check_steps(model, patch(wrapped), mesh_of(), loss)


@check
def fsdp2():
    mesh = mesh_of()
    for tied, units in ((True, ["model.layers.0"]), (False, ["model.norm lm_head"]), (False, ["lm_head"])):
        check_steps(
            granite(tie_word_embeddings=tied), fsdp(patch(granite(tie_word_embeddings=tied)), mesh, *units), mesh
        )
    for units in ([], ["lm_head"]):
        check_steps(granite(), patch(fsdp(granite(), mesh, *units)), mesh, stats_loss)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    check_steps(granite(), patch(fsdp(granite(), mesh, "lm_head", mp_policy=policy)), mesh, tolerance=0.05)


@check
def fsdp2_from_the_meta_device():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    mesh = mesh_of()
    for before, after in ((patch, lambda model: model), (lambda model: model, patch)):
        reference = granite()
        with torch.device("meta"):
            model = before(CAUSAL.from_config(reference.config))
        model = after(fsdp(model, mesh, "model.layers.0", "lm_head")).to_empty(device=DEVICE)
        weights = copy.deepcopy(reference.state_dict())
        set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True))
        model.model.rotary_emb = reference.model.rotary_emb
        check_steps(reference, model, mesh)


@check
def fsdp2_with_lora_on_the_head():
    mesh, head = mesh_of(), "base_model.model.lm_head"
    for units in ([head], [f"{head}.lora_A.default", f"{head}.lora_B.default", f"{head}.base_layer"]):
        reference, model = (with_lora(granite(), target_modules=["q_proj", "lm_head"]) for _ in range(2))
        check_steps(reference, patch(fsdp(model, mesh, *units)), mesh)


def masked_loss(model, labels, num_items_in_batch, **inputs):
    """The model takes a mean, so the ranks need equal counts."""
    return model(**inputs, labels=inputs["input_ids"]).loss


@check
def fsdp2_unit_around_the_head():
    def bert():
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return tiny_model("bert", MASKED, tie_word_embeddings=False, vocab_size=600, **no_dropout)

    mesh = mesh_of()
    check_steps(bert(), patch(fsdp(bert(), mesh, "cls")), mesh, masked_loss, masked_loss)


@check
def fsdp1_with_the_head_as_a_unit():
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    for prepare, loss in ((patch, own_loss), (patch_lazily, loss_of_logits)):
        reference, model, options = granite(), granite(), {"device_id": torch.device(DEVICE), "use_orig_params": True}
        model.lm_head = FSDP(model.lm_head, **options)
        model = FSDP(prepare(model), **options)
        joint, mine = next(batches(dist.get_world_size(), dist.get_rank()))
        own_loss(reference, **joint).backward()
        with fused():
            loss(model, **mine).backward()
        with FSDP.summon_full_params(model, with_grads=True):
            for (name, theirs), ours in zip(reference.named_parameters(), model.parameters(), strict=True):
                assert_same_gradient(name, ours.grad, theirs.grad, 1e-4)


def patch_lazily(model):
    return hf.patch(model, lazy=True, max_workspace_bytes=BUDGET)


def fuse_head(model):
    ct.fuse(model.get_output_embeddings(), max_workspace_bytes=BUDGET)
    return model


def loss_of_logits(model, labels, num_items_in_batch, **inputs):
    """As a trainer computes it, once the model's call has ended."""
    logits = model(**inputs).logits[:, :-1].float()
    return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


def loss_row_by_row(model, labels, num_items_in_batch, **inputs):
    logits, target = model(**inputs).logits[:, :-1], labels[:, 1:]
    picked = logits.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    return (torch.stack([row.logsumexp(-1) for row in logits]) - picked)[target >= 0].sum() / num_items_in_batch


def loss_of_built_logits(model, labels, num_items_in_batch, **inputs):
    logits = model(**inputs).logits[:, :-1].clamp(-1e4, 1e4)
    return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


def built():
    return warnings.catch_warnings(action="ignore", category=hf.NotFusedWarning)


LAZY_CASES = [
    (patch_lazily, loss_of_logits, fused),
    (fuse_head, loss_row_by_row, fused),
    (patch_lazily, loss_of_built_logits, built),
]


@check
def lazy_under_ddp():
    for (prepare, loss, watch), finds in zip(LAZY_CASES, (True, False, True), strict=True):
        model = nn.parallel.DistributedDataParallel(
            prepare(granite(tie_word_embeddings=True)), find_unused_parameters=finds
        )
        check_steps(granite(tie_word_embeddings=True), model, mesh_of(), loss, watch=watch)


@check
def lazy_under_fsdp2():
    mesh = mesh_of()
    for (prepare, loss, watch), tied in itertools.product(LAZY_CASES, (True, False)):
        units = ["model.layers.0"] if tied else ["lm_head"]
        model = fsdp(prepare(granite(tie_word_embeddings=tied)), mesh, *units, reshard_after_forward=True)
        check_steps(granite(tie_word_embeddings=tied), model, mesh, loss, watch=watch)


@check
def lazy_under_tensor_parallelism():
    for loss, watch in ((loss_of_logits, fused), (loss_row_by_row, fused), (loss_of_built_logits, built)):
        style = ColwiseParallel(output_layouts=Replicate())
        model = parallelize_module(patch_lazily(granite()), mesh_of(), {"lm_head": style})
        check_steps(granite(), model, loss=loss, watch=watch)
    model, inputs = parallelize_module(fuse_head(granite()), mesh_of(), {"lm_head": style}), batch()
    with pytest.warns(hf.NotFusedWarning, match="tensor parallelism"):
        torch.testing.assert_close(model(**inputs).loss, granite()(**inputs).loss)


def distilled_from(teacher):
    return lambda student, **inputs: hf.divergence(student, teacher, **inputs, beta=0.5, target_weight=0.3)


@check
def fsdp2_divergence():
    mesh, teacher = mesh_of(), tiny_model("gemma2", vocab_size=600, tie_word_embeddings=False)
    sharded = fsdp(copy.deepcopy(teacher), mesh, "lm_head")
    student = patch(fsdp(granite(), mesh, "lm_head"), MIXTURE_BUDGET)
    check_steps(granite(), student, mesh, distilled_from(sharded), distilled_from(teacher))


@check
def tensor_parallel():
    style = ColwiseParallel(output_layouts=Replicate())
    check_steps(granite(), parallelize_module(patch(granite()), mesh_of(), {"lm_head": style}))


@check
def tensor_parallel_student_and_a_teacher_with_other_padding():
    for classes in (640, 590):
        teacher, style = tiny_model("gemma2", vocab_size=classes), ColwiseParallel(output_layouts=Replicate())
        student = parallelize_module(patch(granite(), 1.5 * BUDGET), mesh_of(), {"lm_head": style})
        check_steps(granite(), student, None, distilled_from(teacher), distilled_from(teacher))


@check
def head_split_along_its_hidden_dimension_warns():
    style, inputs = RowwiseParallel(input_layouts=Replicate()), batch()
    model = parallelize_module(patch(granite()), mesh_of(), {"lm_head": style})
    with pytest.warns(hf.NotFusedWarning, match="split along its hidden dimension"):
        torch.testing.assert_close(model(**inputs).loss, granite()(**inputs).loss)


@check
def loaded_with_a_tensor_parallel_plan():
    folder = shared_folder(granite())
    if not hasattr(transformers.distributed.DistributedConfig, "tp_size"):  # then a hook gathers plain shards' logits
        model, inputs = (
            patch(CAUSAL.from_pretrained(folder, tp_plan={"lm_head": "colwise_gather_output"}).train()),
            batch(),
        )
        assert model.lm_head.weight.shape[0] == 300
        with pytest.warns(hf.NotFusedWarning):
            torch.testing.assert_close(model(**inputs).loss, granite()(**inputs).loss)
        return
    plan = transformers.distributed.DistributedConfig(tp_size=dist.get_world_size())
    for loss in (own_loss, stats_loss):
        model = CAUSAL.from_pretrained(folder, distributed_config=plan).train()
        assert model.lm_head.weight.to_local().shape[0] == 300
        check_steps(granite(), patch(model), loss=loss)


@check
def fsdp2_over_tensor_parallel():
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # ColwiseParallel's own, patched or not
    mesh = mesh_of(dist.get_world_size() // 2, 2, names=("dp", "tp"))
    model = parallelize_module(patch(granite()), mesh["tp"], {"lm_head": ColwiseParallel()})
    check_steps(granite(), fsdp(model, mesh["dp"], "lm_head"), mesh["dp"])
