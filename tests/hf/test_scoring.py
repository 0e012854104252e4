"""hf.token_stats and hf.divergence against the same formulas on the models' own logits."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import crossent_triton as ct
from crossent_triton import hf

from .tiny_models import (
    BUDGET,
    CAUSAL,
    LENGTH,
    MASKED,
    ROWS,
    SEQ2SEQ,
    VOCABULARY,
    assert_same_step,
    batch,
    inputs_for,
    no_logits,
    step,
    tiny_model,
)

pytestmark = pytest.mark.host


def target_of(labels, auto=CAUSAL):
    return F.pad(labels[:, 1:], (0, 1), value=-100) if auto is CAUSAL else labels


def as_step(model, inputs, loss):
    return step(model, inputs, call=lambda **inputs: SimpleNamespace(loss=loss(**inputs)))


def check_token_stats(model, inputs, auto=CAUSAL, prepare=lambda model: model):
    target, found = target_of(inputs["labels"], auto), []
    counted = target != -100
    weights = torch.randn(target.shape, device=target.device)

    def loss(log_probs, entropy, argmax):
        found.append((log_probs, entropy, argmax))
        return (weights * log_probs).mean() + entropy.mean()

    def theirs(**inputs):
        policy = torch.distributions.Categorical(logits=model(**inputs).logits / 0.7)
        log_probs = policy.log_prob(target * counted)
        return loss(log_probs * counted, policy.entropy() * counted, policy.logits.argmax(-1).where(counted, -1))

    def ours(**inputs):
        stats = hf.token_stats(prepared, **inputs, temperature=0.7, entropy=True, argmax=True)
        return loss(stats.log_probs, stats.entropy, stats.argmax)

    expected = as_step(model, inputs, theirs)
    prepared = prepare(model)
    assert_same_step(as_step(model, inputs, ours), expected)
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("family", "auto"),
    [("granite", CAUSAL), ("cohere", CAUSAL), ("gemma2", CAUSAL), ("t5", SEQ2SEQ), ("bart", SEQ2SEQ), ("bert", MASKED)],
)
def test_token_stats(family, auto, patched, heads):
    model = tiny_model(family, auto)
    before = [set(vars(each)) for each in model.modules()]
    check_token_stats(model, inputs_for(model), auto, hf.patch if patched else hf.unpatch)
    assert len(heads) == 1
    assert [set(vars(each)) for each in hf.unpatch(model).modules()] == before


def test_token_stats_make_no_logits_within_the_budget_of_the_patch(heads):
    model = hf.patch(tiny_model("gemma2").eval(), max_workspace_bytes=BUDGET)
    with no_logits(ROWS * LENGTH):
        hf.token_stats(model, **batch(ROWS, LENGTH)).log_probs.sum().backward()


def test_token_stats_through_peft_and_the_compiler(heads):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    check_token_stats(peft.get_peft_model(tiny_model("granite"), config), batch())
    torch.compiler.reset()
    model = tiny_model("granite", num_hidden_layers=1)
    check_token_stats(model, batch(), prepare=lambda model: torch.compile(model, backend="eager"))


def with_hook(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.abs())
    return model


def test_token_stats_of_a_head_that_cannot_be_fused():
    with pytest.warns(hf.NotFusedWarning, match="`abs`"):
        check_token_stats(with_hook(tiny_model("granite")), batch())


def test_bad_arguments():
    model, inputs = tiny_model("llama"), batch()
    with pytest.raises(ValueError, match=r"labels of shape \[2, 4\] do not fit"):
        hf.token_stats(model, **{**inputs, "labels": inputs["labels"][:, :4]})
    with pytest.raises(TypeError, match="labels must be a tensor of class indices"):
        hf.token_stats(model, **{**inputs, "labels": None})
    with pytest.raises(ValueError, match="temperature"):
        hf.token_stats(model, **inputs, temperature=0)
    with pytest.raises(ValueError, match="beta"):
        hf.divergence(model, model, **inputs, beta=2)
    with pytest.raises(ValueError, match="one vocabulary, but have 601 and 2000"):
        hf.divergence(model, tiny_model("llama", vocab_size=2000), **inputs)


def reference_divergence(student, teacher, labels, beta, target_weight, **inputs):
    target = target_of(labels)
    counted = target != -100
    own, other = (each(**inputs).logits[counted][:, :VOCABULARY].double() for each in (student, teacher))
    own_log, other_log = (own / 2).log_softmax(-1), (other.detach() / 2).log_softmax(-1)

    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1).mean()

    if 0 < beta < 1:
        mixed = (beta * other_log.exp() + (1 - beta) * own_log.exp()).log()
        value = beta * kl(other_log, mixed) + (1 - beta) * kl(own_log, mixed)
    else:
        value = kl(own_log, other_log) if beta else kl(other_log, own_log)
    return (value + target_weight * F.cross_entropy(own, target[counted])).float()


def check_divergence(student, teacher, inputs, beta=0.0, target_weight=0.0):
    options = {"beta": beta, "target_weight": target_weight}
    expected = as_step(student, inputs, lambda **inputs: reference_divergence(student, teacher, **options, **inputs))
    actual = as_step(
        student, inputs, lambda **inputs: hf.divergence(student, teacher, temperature=2.0, **options, **inputs)
    )
    assert_same_step(actual, expected)
    assert all(each.grad is None for each in teacher.parameters())


@pytest.mark.parametrize(("beta", "target_weight"), [(0.0, 0.0), (1.0, 0.5), (0.3, 0.0)])
def test_divergence_of_heads_with_their_own_widths_scales_and_padding(beta, target_weight, heads):
    teacher = tiny_model("granite", hidden_size=32, vocab_size=640)
    check_divergence(tiny_model("gemma2"), teacher, batch(), beta, target_weight)


def test_divergence_on_the_kernels(launches, heads):
    check_divergence(tiny_model("granite"), tiny_model("gemma2"), batch(), 0.5, 0.5)


def test_divergence_makes_no_logits_and_takes_a_count(heads):
    student, teacher = hf.patch(tiny_model("gemma2"), max_workspace_bytes=BUDGET), tiny_model("granite")
    inputs = batch(ROWS, LENGTH)
    with no_logits(ROWS * LENGTH):
        (loss := hf.divergence(student, teacher, **inputs)).backward()
    count = (inputs["labels"][:, 1:] != -100).sum()
    torch.testing.assert_close(hf.divergence(student, teacher, **inputs, num_items_in_batch=2 * count), loss / 2)


@pytest.mark.parametrize("side", [0, 1])
def test_divergence_where_one_side_cannot_be_fused(side):
    models = [tiny_model("gemma2"), tiny_model("granite", vocab_size=640)]
    with_hook(models[side])
    with pytest.warns(hf.NotFusedWarning):
        check_divergence(*models, batch(), 0.5, 0.5)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_need_no_labels(kind, heads):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, teacher, inputs = peft.get_peft_model(tiny_model("granite"), config), tiny_model("gemma2"), batch()
    target = target_of(inputs["labels"])
    own, other = (each(**inputs).logits[:, -target.shape[1] :].double().log_softmax(-1) for each in (model, teacher))
    log_probs = -F.nll_loss(own.transpose(1, 2), target, reduction="none")
    divergence = (other.exp() * (other - own)).sum(-1)[target != -100].mean()
    torch.testing.assert_close(hf.token_stats(model, **inputs).log_probs, log_probs.float())
    torch.testing.assert_close(hf.divergence(model, teacher, **inputs), divergence.float())


def test_xlnet_scores_the_tokens_that_it_is_asked_for(heads):
    model = tiny_model("xlnet").eval()
    inputs = inputs_for(model)
    log_probs = hf.token_stats(model, **inputs).log_probs
    torch.testing.assert_close(-log_probs[inputs["labels"] != -100].mean(), model(**inputs).loss)


def test_divergence_takes_a_count_with_one_dimension_as_the_patch_does(heads):
    student, teacher, inputs = tiny_model("granite"), tiny_model("gemma2"), batch()
    count = torch.tensor([7], device=inputs["labels"].device)
    losses = [hf.divergence(student, teacher, **inputs, num_items_in_batch=each) for each in (count, 7)]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("is_fused", [True, False])
def test_token_stats_takes_what_the_linear_function_does(is_fused, recwarn):
    model, inputs = tiny_model("llama"), batch()
    labels, ids = inputs.pop("labels"), inputs["input_ids"]
    head = model.model(**inputs).last_hidden_state, model.lm_head.weight
    model = model if is_fused else with_hook(model)
    several, temperature = torch.stack([labels, ids + 1], -1), ids / 50
    for target, options in (
        (several, {}),
        (labels, {"support": torch.stack([ids, ids + 7], -1), "temperature": temperature}),
        (ids, {"ignore_index": int(ids[0, 3]), "argmax": True, "max_workspace_bytes": BUDGET}),
    ):
        for name, shift in (("labels", 1), ("shift_labels", 0)):
            found = hf.token_stats(model, **inputs, **{name: target}, **options)
            if is_fused:
                expected = ct.linear_token_stats(*head, target, shift=shift, **options)
            else:  # the hook changes the logits
                logits = model(**inputs).logits
                expected = ct.linear_token_stats(
                    logits, torch.eye(VOCABULARY, device=ids.device), target, shift=shift, **options
                )
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keyword", ["shift", "softcap", "token_weight", "normalizer", "vocab_size", "z_loss"])
def test_no_keyword_of_the_linear_functions_is_swallowed(keyword):
    model = tiny_model("llama")
    for function, models in ((hf.token_stats, [model]), (hf.divergence, [model, model])):
        with pytest.raises(TypeError, match=f"does not take {keyword}"):
            function(*models, **batch(), **{keyword: 1})


def test_divergence_for_each_token_and_with_shifted_labels(heads):
    student, teacher, inputs = tiny_model("granite"), tiny_model("gemma2"), batch()
    mean, target = hf.divergence(student, teacher, **inputs), target_of(inputs.pop("labels"))
    each = hf.divergence(student, teacher, **inputs, shift_labels=target, reduction="none")
    assert torch.equal(each > 0, target != -100)
    torch.testing.assert_close(each.sum() / (target != -100).sum(), mean)


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_teacher_with_a_longer_prompt(is_fused, recwarn):
    student, teacher, inputs = tiny_model("granite"), tiny_model("gemma2"), batch()
    teacher = teacher if is_fused else with_hook(teacher)
    inputs["labels"][:, 0] = -100
    longer = torch.cat([batch()["input_ids"], inputs["input_ids"]], 1)
    own_inputs = {"input_ids": longer, "labels": F.pad(inputs["labels"], (9, 0), value=-100)}
    own, other = (
        student(**inputs).logits.double().log_softmax(-1),
        teacher(longer).logits[:, 9:].double().log_softmax(-1),
    )
    expected = (other.exp() * (other - own)).sum(-1)[target_of(inputs["labels"]) != -100].mean()
    torch.testing.assert_close(hf.divergence(student, teacher, **inputs, teacher_inputs=own_inputs), expected.float())
    with pytest.raises(ValueError, match="must count the same tokens"):
        hf.divergence(student, teacher, **inputs, teacher_inputs={**own_inputs, "labels": longer})


def test_a_teacher_with_another_tokenizer_warns(recwarn):
    student = tiny_model("llama", bos_token_id=5, eos_token_id=5)
    hf.divergence(student, tiny_model("llama", vocab_size=640, bos_token_id=5, eos_token_id=7), **batch())
    assert not [each for each in recwarn if "tokenizers" in str(each.message)]
    with pytest.warns(UserWarning, match="different tokenizers"):
        hf.divergence(student, tiny_model("llama", vocab_size=640, bos_token_id=0, eos_token_id=0), **batch())
