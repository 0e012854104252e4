"""Sharded training on two real ranks. The checks are in `stack_checks.py` and `zero_checks.py`."""

import importlib.util

import pytest

from ..parallel.launcher import assert_passes

pytestmark = [pytest.mark.host, pytest.mark.xdist_group("stacks")]
# Each check, and the packages that it needs. DeepSpeed changes PyTorch for good, so its checks come last.
NEEDS = {
    "stack_checks:ddp": [],
    "stack_checks:fsdp2": [],
    "stack_checks:fsdp2_from_the_meta_device": [],
    "stack_checks:fsdp2_with_lora_on_the_head": ["peft"],
    "stack_checks:fsdp2_unit_around_the_head": [],
    "stack_checks:fsdp1_with_the_head_as_a_unit": [],
    "stack_checks:lazy_under_ddp": [],
    "stack_checks:lazy_under_fsdp2": [],
    "stack_checks:lazy_under_tensor_parallelism": [],
    "stack_checks:tensor_parallel_student_and_a_teacher_with_other_padding": [],
    "stack_checks:fsdp2_divergence": [],
    "stack_checks:tensor_parallel": [],
    "stack_checks:head_split_along_its_hidden_dimension_warns": [],
    "stack_checks:loaded_with_a_tensor_parallel_plan": ["accelerate"],
    "stack_checks:fsdp2_over_tensor_parallel": [],
    "zero_checks:zero3_after_patching": ["deepspeed"],
    "zero_checks:zero3_with_lora_on_the_head": ["deepspeed", "peft"],
    "zero_checks:zero3_masked_model": ["deepspeed"],
    "zero_checks:zero3_loss_module": ["deepspeed"],
    "zero_checks:zero3_lazy": ["deepspeed"],
    "zero_checks:lazy_with_deepspeeds_accumulation_and_step": ["deepspeed"],
    "zero_checks:zero3_from_loading": ["deepspeed", "accelerate"],
    "zero_checks:zero3_with_trl": ["deepspeed", "trl"],
    "zero_checks:zero3_divergence": ["deepspeed", "accelerate"],
}
POSSIBLE = [f"{__package__}.{name}" for name, needs in NEEDS.items() if all(map(importlib.util.find_spec, needs))]


@pytest.mark.parametrize("name", NEEDS)
def test_stack(name):
    if (check := f"{__package__}.{name}") not in POSSIBLE:
        pytest.skip(f"needs {' and '.join(NEEDS[name])}")
    assert_passes(2, check, POSSIBLE)
