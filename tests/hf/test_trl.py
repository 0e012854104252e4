"""TRL's trainers give the same curves and metrics on our head as on their own."""

import copy
import inspect

import pytest
import torch

import crossent_triton as ct
from crossent_triton import hf

from ..oracle import DEVICE
from .tiny_models import BUDGET, LENGTH, ROWS, VOCABULARY, batch, no_logits, tiny_model
from .trainers import arguments, assert_same_run, rows, tokenizer, trained

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.host


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    hf.unpatch_trl()


def model(seed=0):
    made = tiny_model("gemma2", num_hidden_layers=1)
    made.lm_head.weight.data.mul_(0.3 + 0.1 * seed)
    return made


def texts(*names, count=2 * ROWS, **constants):
    generator = torch.Generator().manual_seed(4)

    def text():
        return " " + " ".join(map(str, torch.randint(10, 90, (LENGTH // 2,), generator=generator).tolist()))

    made = [{name: text() for name in names} for _ in range(count)]
    return datasets.Dataset.from_list(
        [{**row, **{name: values[i % 2] for name, values in constants.items()}} for i, row in enumerate(made)]
    )


def reward(completion_ids, **unused):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def sft(folder, student=None, **options):
    data = datasets.Dataset.from_list(rows())
    options = arguments(trl.SFTConfig, folder, **options)
    return trl.SFTTrainer(student or model(), options, train_dataset=data, processing_class=tokenizer())


def dpo(folder):
    options = arguments(trl.DPOConfig, folder, use_weighting=True)
    data = texts("prompt", "chosen", "rejected")
    return trl.DPOTrainer(model(), model(1), options, train_dataset=data, processing_class=tokenizer())


def kto(folder):
    data = texts("prompt", "completion", label=(True, False))
    options = arguments(trl.KTOConfig, folder)
    return trl.KTOTrainer(model(), model(1), options, train_dataset=data, processing_class=tokenizer())


def sampling(kind, folder, **options):
    return arguments(kind, folder, max_completion_length=LENGTH // 2, temperature=0.8, **options)


def grpo(folder, kind=trl.GRPOTrainer, **options):
    options = sampling(trl.GRPOConfig, folder, num_generations=4, **options)
    return kind(model(), reward, options, train_dataset=texts("prompt"), processing_class=tokenizer())


class WithSupport(trl.GRPOTrainer):
    """Only vLLM reports the tokens that top-k kept. This reports sets of the same form, which hold the sampled one."""

    def _generate_single_turn(self, *args, **kwargs):
        completions, log_probs, _ = super()._generate_single_turn(*args, **kwargs)
        kept = [[[(token + 7 * i) % VOCABULARY for i in range(2 + token % 4)] for token in ids] for ids in completions]
        return completions, log_probs, kept


def rloo(folder):
    options = sampling(trl.RLOOConfig, folder, num_generations=4, beta=0.0)
    return trl.RLOOTrainer(model(), reward, options, train_dataset=texts("prompt"), processing_class=tokenizer())


def distillation(folder, beta):
    options = sampling(trl.DistillationConfig, folder, beta=beta)
    teacher = tiny_model("granite", hidden_size=32)
    return trl.DistillationTrainer(model(), teacher, options, texts("prompt"), processing_class=tokenizer())


TRAINERS = {
    "SFT": sft,
    "SFT with label smoothing": lambda folder: sft(folder, label_smoothing_factor=0.2),
    "DPO": dpo,
    "KTO": kto,
    "GRPO": grpo,
    "GRPO with top_k": lambda folder: grpo(folder, WithSupport, top_k=5),
    "RLOO": rloo,
    "distillation by KL": lambda folder: distillation(folder, 0.0),
    "distillation by Jensen-Shannon": lambda folder: distillation(folder, 0.5),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_the_same_curve_and_metrics(name, tmp_path, heads, monkeypatch):
    expected = trained(TRAINERS[name](tmp_path))
    hf.patch_trl(max_workspace_bytes=1.5 * BUDGET)  # DPO has twice the tokens
    heads.clear()  # of the calls that checked the seam
    monkeypatch.delattr(trl.kernels.ChunkedLogProbFunction, "forward")
    monkeypatch.delattr(trl.kernels.chunked_divergence.ChunkedDivergenceFunction, "forward")
    assert_same_run(trained(TRAINERS[name](tmp_path), fused=True), expected)
    assert len(heads) >= 3


@pytest.mark.parametrize("with_score_ids", [False, True])
def test_a_target_outside_its_support_has_trls_value(with_score_ids):
    hidden, weight = torch.randn(2, 8, device=DEVICE), torch.randn(9, 8, device=DEVICE)
    targets, support = torch.tensor([1, 3], device=DEVICE), torch.tensor([[4, 6], [3, 0]], device=DEVICE)
    arguments = hidden, weight, None, targets, 1.0, 8, None, 1.0, (), support, support if with_score_ids else None
    expected = trl.trainer.utils._ChunkedLogProbFunction.apply(*arguments)
    hf.patch_trl()
    seam = trl.trainer.utils._ChunkedLogProbFunction
    assert isinstance(seam, hf.trl_seam.LogProbs)
    torch.testing.assert_close(seam.apply(*arguments), expected)


def test_the_whole_seam_on_the_kernels(launches, heads):
    fused, inputs = tiny_model("gemma2"), batch()
    fused.config.unpadded_vocab_size = VOCABULARY - 9
    fields = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")
    trl.trainer.utils.add_fused_lm_head(fused, temperature=0.7, outputs=fields[:-1])
    support = inputs["input_ids"][..., None] + torch.tensor([0, 100, 200, 300], device=DEVICE)
    support[:, ::2, 2:] = -1

    def results():
        fused.zero_grad()
        outputs = fused(**inputs, fused_lm_head=True, support_ids=support, score_ids=support[..., 1:])
        (outputs.loss + outputs.entropy.mean() + outputs.score_log_probs.mean()).backward()
        return [outputs[name] for name in fields], [each.grad for each in fused.parameters()]

    expected = results()
    hf.patch_trl()
    heads.clear()
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-5)
    assert len(heads) == 1


@pytest.mark.parametrize("order", ["patched first", "patched last", "copied"])
def test_the_budget_of_a_models_own_patch_applies(order, heads):
    hf.patch_trl(max_workspace_bytes=2**30)
    fused, other = tiny_model("llama"), tiny_model("llama")
    if order != "patched last":
        hf.patch(fused, max_workspace_bytes=BUDGET)
    fused = copy.deepcopy(fused) if order == "copied" else fused
    for each in (fused, other):
        trl.trainer.utils.add_fused_lm_head(each)
    if order == "patched last":
        hf.patch(fused, max_workspace_bytes=BUDGET)
    with no_logits(ROWS * LENGTH):
        fused(**batch(ROWS, LENGTH), fused_lm_head=True).loss.backward()
    with pytest.raises(AssertionError, match="allocated at once"), no_logits(ROWS * LENGTH):
        other(**batch(ROWS, LENGTH), fused_lm_head=True).loss.backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_head_that_is_to_run_in_fp32_is_not_copied(frozen, heads):
    hidden = torch.randn(20, 256, device=DEVICE, requires_grad=True)
    weight = (torch.randn(4000, 256, device=DEVICE) / 16).bfloat16().requires_grad_(not frozen)
    targets, wanted = torch.arange(20, device=DEVICE), (hidden, weight)[: 2 - frozen]
    expected = -torch.nn.functional.cross_entropy(hidden.double() @ weight.double().t(), targets, reduction="none")
    hf.patch_trl(max_workspace_bytes=BUDGET)
    with no_logits(256, 4001):  # of which the head's gradient in bf16 is just short
        found, *_ = trl.trainer.utils._ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 8)
        gradients = torch.autograd.grad(found.sum(), wanted)
    torch.testing.assert_close(found, expected.float())
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), wanted))


def test_a_frozen_head_holds_nothing_larger_than_its_hidden_states(heads):
    hidden, weight = torch.randn(64, 32, device=DEVICE, requires_grad=True), torch.randn(4000, 32, device=DEVICE)
    hf.patch_trl()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.nbytes) or each, lambda each: each):
        trl.trainer.utils._ChunkedLogProbFunction.apply(hidden, weight, None, torch.arange(64, device=DEVICE), 1.0, 8)
    assert max(size for size in sizes if size != weight.nbytes) == hidden.nbytes


def test_a_patched_model_alone_warns(tmp_path):
    with pytest.warns(hf.NotFusedWarning, match=r"call hf\.patch_trl\(\)"):
        sft(tmp_path, hf.patch(model()), max_steps=1).train()


def test_patched_after_the_trainer_was_made(tmp_path, heads):
    expected = trained(sft(tmp_path))
    hf.patch_trl()
    trainer = sft(tmp_path)
    hf.patch(trainer.model, return_stats=True)
    assert_same_run(trained(trainer), expected)


@pytest.mark.parametrize("option", ["z_loss", "label_smoothing"])
def test_options_that_the_trainer_would_drop_are_refused(option, tmp_path):
    hf.patch_trl()
    with pytest.raises(hf.UnsupportedModelError, match=f"SFTTrainer computes a loss of its own.*{option}"):
        sft(tmp_path, hf.patch(model(), **{option: 0.1})).train()


def test_unpatch_restores():
    def seam():
        distillation = trl.trainer.distillation_trainer
        utils = trl.trainer.utils
        return utils._ChunkedLogProbFunction, distillation._chunked_divergence_loss, trl.SFTTrainer.compute_loss

    before = seam()
    hf.patch_trl()
    hf.patch_trl()
    assert all(now is not then for now, then in zip(seam(), before, strict=True))
    hf.unpatch_trl()
    assert seam() == before


@pytest.mark.parametrize("change", ["gone", "arguments", "results"])
def test_a_version_that_does_not_fit_is_refused(change, monkeypatch):
    utils = trl.trainer.utils
    own = utils._ChunkedLogProbFunction

    class Other:
        forward = own.forward if change == "results" else lambda ctx, hidden, weight, something_new: None

        def apply(*arguments):
            log_probs, *rest = own.apply(*arguments)
            return -log_probs, *rest

    if change == "gone":
        monkeypatch.delattr(utils, "_ChunkedLogProbFunction")
    else:
        monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Other)
    reason = {"gone": "no attribute", "arguments": "something_new", "results": "on a test input"}[change]
    with pytest.raises(ImportError, match=f"does not fit TRL {trl.__version__}: .*{reason}"):
        hf.patch_trl()
    assert getattr(utils, "_ChunkedLogProbFunction", Other) is Other


def test_orpo_computes_its_own_loss_from_lazy_logits(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    def orpo(student):
        options = arguments(ORPOConfig, tmp_path, remove_unused_columns=False)
        data = texts("prompt", "chosen", "rejected")
        return ORPOTrainer(student, options, train_dataset=data, processing_class=tokenizer())

    expected = trained(orpo(model()))
    lazy = hf.patch(model(), lazy=True, max_workspace_bytes=2 * BUDGET)
    monkeypatch.setattr(trl.trainer.utils, "_supports_trl_loss_kernel", lambda *unused: True)  # as on a GPU
    with ct.watch() as seen:
        assert_same_run(trained(orpo(lazy), fused=True), expected)
    assert seen.fused >= 6 and not seen.built
    monkeypatch.setattr(trl.trainer.utils, "_supports_trl_loss_kernel", lambda *unused: False)
    hf.patch_trl()
    with pytest.warns(hf.NotFusedWarning, match="a step of ORPOTrainer did not use the model's own loss"):
        orpo(warned := hf.patch(model())).train()
    with ct.watch(strict=True), pytest.raises(RuntimeError, match="did not use the model's own loss"):
        orpo(warned).train()


def test_a_cap_that_trl_does_not_know_of_is_the_models_own(heads):
    fused, inputs = tiny_model("recurrent_gemma", logits_soft_cap=2.0), batch()
    expected = fused(**inputs).loss
    trl.trainer.utils.add_fused_lm_head(fused)
    hf.patch_trl()
    torch.testing.assert_close(fused(**inputs, fused_lm_head=True).loss, expected)


def test_a_head_that_trl_cannot_express_warns():
    fused = tiny_model("bert")
    trl.trainer.utils.add_fused_lm_head(fused)
    hf.patch_trl()
    with pytest.warns(UserWarning, match="may do more between its backbone and its logits"):
        fused(**batch(), fused_lm_head=True)


def test_an_older_release_that_lacks_the_last_argument_fits(monkeypatch):
    utils, own = trl.trainer.utils, trl.trainer.utils._ChunkedLogProbFunction

    class Older:
        apply = own.apply

        def forward():
            pass

    signature = inspect.signature(own.forward)
    Older.forward.__signature__ = signature.replace(parameters=list(signature.parameters.values())[:-1])
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Older)
    hf.patch_trl()
    assert isinstance(utils._ChunkedLogProbFunction, hf.trl_seam.LogProbs)
    hf.unpatch_trl()


def test_activation_offloading_leaves_a_patched_model_fused(heads):
    from trl.models.activation_offloading import NoOpManager

    # These are the hooks with which `get_act_offloading_ctx_manager` exempts the head. That needs an accelerator.
    fused, exempt = hf.patch(model()), NoOpManager()
    fused.lm_head.register_forward_pre_hook(lambda *unused: exempt.__enter__())
    fused.lm_head.register_forward_hook(lambda *unused: exempt.__exit__(), always_call=True)
    with torch.autograd.graph.save_on_cpu():
        assert fused(**batch()).logits is None
