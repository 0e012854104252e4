"""The configuration of any transformers model type, shrunk, with scales and caps that matter."""

import dataclasses
import inspect

from transformers import PretrainedConfig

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
    "num_decoder_layers num_encoder_layers": 2,
    "d_kv": 16,
    "max_source_positions": 16,
    "decoder_start_token_id": 1,
}
SMALL = {name: value for names, value in SMALL.items() for name in names.split()}
NEEDED_IF_UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
THAT_MATTER = {
    "final_logit_softcapping": 2.0, "logits_soft_cap": 2.0, "output_logit_soft_cap": 2.0, "logit_scale": 0.4,
    "logits_scaling": 3.0, "lm_head_multiplier": 0.6, "output_multiplier": 0.7,
}  # fmt: skip
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# For the types whose sizes must fit each other in ways of their own. A dictionary changes a part's configuration.
SPECIAL = {
    "blt": {name: {"hidden_size_global": 64} for name in ("encoder_config", "decoder_config")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**ROPE, "mrope_section": [2, 2, 4]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "adapter_in_dim": 64, "adapter_out_dim": 64},
    "encoder-decoder": {"pad_token_id": 0},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_output_size": 64},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "luke": {"entity_vocab_size": 16},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "moonshine": {"pad_token_id": 0},
    "perceiver": {"d_latents": 64, "num_self_attends_per_block": 1, "max_position_embeddings": 9},
    "reformer": {  # which seeds its dropout from the clock
        "axial_pos_embds_dim": [32, 32], "axial_pos_shape": [3, 3], "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0, "hash_seed": 0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
    "qwen4_exp_text": {
        "num_hidden_layers": 4, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16,
        "indexer_budget": 8, "indexer_compress_ratio": 2,
    },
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
    special = dict(SPECIAL.get(kind.model_type, {}))
    for name in kind.sub_configs:
        if isinstance(part := getattr(default, name, None), PretrainedConfig):
            values[name] = {**tiny_config(type(part), keep_depth).to_dict(), **special.pop(name, {})}
    return kind(**{**values, **special, **overrides})
