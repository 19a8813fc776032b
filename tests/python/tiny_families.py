"""The settings of a tiny model of each family, with its unusual ones on."""

import json

import torch
import transformers as hf

SIZES = {"vocab_size": 70, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "max_position_embeddings": 64}
HEADS = {"num_key_value_heads": 2, "head_dim": 16}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 300.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.5}
LONG = SCALED | {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
GEMMA4 = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "sliding_window": 4}
GEMMA4 |= {
    "global_head_dim": 32,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 4.0,
}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 70, "initializer_range": 0.1}
PHI3 = {"pad_token_id": 3, "partial_rotary_factor": 0.5}
PHI3 |= {"rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.3], "long_factor": [1.5, 4.0]}}
QWEN3_5 = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "rms_norm_eps": 1e-3}
QWEN3_5 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
QWEN3_5 |= {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
DECODERS = {
    "llama": HEADS | {"attention_bias": True, "mlp_bias": True, "pad_token_id": 3, "rope_parameters": LLAMA3},
    "llama, tied with yarn": {"tie_word_embeddings": True, "rope_parameters": SCALED | {"rope_type": "yarn"}},
    "llama, longrope": {"hidden_act": "gelu", "rope_parameters": LONG},
    "llama, dynamic": {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral": HEADS | {"sliding_window": 6, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "qwen2": SLIDING | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": HEADS | SLIDING | {"attention_bias": True, "rms_norm_eps": 1e-2},
    "qwen3_5_text": HEADS | QWEN3_5 | {"attention_bias": True},
    "qwen3_5_text, odd": HEADS | QWEN3_5 | {"layer_types": None, "full_attention_interval": 3, "rope_parameters": None},
    "gemma2": HEADS | {"sliding_window": 4, "query_pre_attn_scalar": 9},
    "gemma3_text": HEADS | {"sliding_window": 4, "query_pre_attn_scalar": 9, "sliding_window_pattern": 3},
    "gemma4_text": HEADS | GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True},
    "gemma4_text, plain": HEADS | {"hidden_size_per_layer_input": 0, "global_head_dim": 16, "sliding_window": 4},
    "smollm3": HEADS
    | {"no_rope_layers": [1, 0, 1], "use_sliding_window": True, "sliding_window": 5, "pad_token_id": 3},
    "phi3": PHI3 | {"num_key_value_heads": 2, "sliding_window": 7, "original_max_position_embeddings": 16},
    "olmo3": HEADS | {"num_hidden_layers": 4, "sliding_window": 4, "attention_bias": True},
    "gpt2": {"activation_function": "gelu"},
}
DECODERS["qwen3_5_text, odd"] |= {"linear_conv_kernel_dim": 3, "linear_value_head_dim": 5, "tie_word_embeddings": True}
DECODERS["olmo3"] |= {"rope_scaling": SCALED | {"rope_type": "yarn", "attention_factor": 1.2}}
DECODERS["gemma2"] |= {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}
DECODERS["gemma3_text"] |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
ENCODERS = {
    "bert": {"layer_norm_eps": 1e-3},
    "roberta": {"layer_norm_eps": 1e-3},
    "distilbert": {"hidden_dim": 48, "activation": "relu"},
    "modernbert": {"pad_token_id": 1, "local_attention": 6, "local_rope_theta": 50.0, "classifier_pooling": "mean"},
    "modernbert, biased": {"pad_token_id": 1, "local_attention": 8, "global_attn_every_n_layers": 2},
}
ENCODERS["modernbert, biased"] |= dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)


def saved(kind, folder, family, settings):
    """Norms and biases get random values too, since their first ones would hide a fault."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family.partition(",")[0], **json.loads(json.dumps(SIZES | settings)))
    model = kind.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 4
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # At its first values, a head forgets within a token.
            parameter.data.uniform_(-5, 0)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model
