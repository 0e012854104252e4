"""Any transformers model type, shrunk to a size that a test can train, with scales and caps that matter."""

import dataclasses
import inspect

import torch
from transformers import AutoModelForCausalLM, PretrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from ..oracle import DEVICE

VOCABULARY = 601
SMALL = {
    "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab": VOCABULARY,
    "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width": 64,
    "embedding_dim attention_hidden_size hidden_dim": 64,
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff n_inner ffn_hidden_size d_inner": 64,
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size mlp_intermediate_size": 64,
    "moe_intermediate_size shared_expert_intermediate_size": 32,
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads num_kv_heads linear_num_key_heads linear_num_value_heads index_n_heads": 4,
    "head_dim v_head_dim global_head_dim linear_key_head_dim linear_value_head_dim index_head_dim kv_channels": 16,
    "kv_lora_rank q_lora_rank hidden_size_per_layer_input state_size mamba_d_state ssm_state_size": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads": 8,
    "mamba_d_head mamba_head_dim": 16,
    "mamba_d_ssm": 128,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts": 2,
    "n_group topk_group first_k_dense_replace n_groups": 1,
    "num_kv_shared_layers": 0,
    "max_position_embeddings n_positions": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL = {name: value for names, value in SMALL.items() for name in names.split()}
NEEDED_IF_UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
THAT_MATTER = {
    "final_logit_softcapping": 2.0, "logits_soft_cap": 2.0, "output_logit_soft_cap": 2.0, "logit_scale": 0.4,
    "logits_scaling": 3.0, "lm_head_multiplier": 0.6, "output_multiplier": 0.7, "is_decoder": True,
}  # fmt: skip


def tiny_config(kind, keep_depth=False, **overrides):
    fields = {field.name for field in dataclasses.fields(kind)} | set(inspect.signature(kind.__init__).parameters)
    default = kind()
    values = {name: value for name, value in THAT_MATTER.items() if name in fields}
    for name, value in SMALL.items():
        is_depth = "layer" in name and value == 2
        current = vars(default).get(name)
        if name in fields and (isinstance(current, int) or name in NEEDED_IF_UNSET) and not (keep_depth and is_depth):
            values[name] = value
    for name in kind.sub_configs:
        if isinstance(part := getattr(default, name, None), PretrainedConfig):
            values[name] = tiny_config(type(part), keep_depth).to_dict()
    return kind(**{**values, **overrides})


def tiny_model(model_type, auto=AutoModelForCausalLM, keep_depth=False, **overrides):
    config = tiny_config(CONFIG_MAPPING[model_type], keep_depth, **overrides)
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in auto.from_config(config).parameters()) > 3e7:
            raise MemoryError("still large")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).to(DEVICE).train()
    head = model.get_output_embeddings()
    if head is not None:
        with torch.no_grad():
            for parameter in head.parameters():
                parameter.normal_(std=0.5)  # logits that reach 10, and a bias that is not zero
    return model


def batch(rows=2, length=9):
    ids = torch.randint(10, 90, (rows, length), device=DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(ids % 4 == 0, -100)}


def step(model, inputs, **extra):
    """The outputs, and the gradients by name."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model(**inputs, **extra, use_cache=False)
    outputs.loss.backward()
    return outputs, {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def assert_same_step(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual[0].loss, expected[0].loss, rtol=tolerance / 10, atol=tolerance / 10)
    assert actual[1].keys() == expected[1].keys()
    largest = max(each.norm() for each in expected[1].values())
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).norm() <= tolerance * (gradient.norm() + 0.01 * largest), name
