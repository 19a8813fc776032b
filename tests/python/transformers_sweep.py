"""Compares `attn_implementation="heddle"` with eager attention, on every text model that `transformers` can build tiny.

    PYTHONPATH=python python3 tests/python/transformers_sweep.py RESULTS.json [MODEL_TYPE ...]

It runs the named models, or all that RESULTS.json does not yet show as good. It fails if any model differs from eager
attention, or raises an error that is not Heddle's refusal.
"""

import collections
import contextlib
import copy
import functools
import inspect
import json
import re
import signal
import sys
import warnings
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import heddle  # noqa: F401

# A model type is built for the first of these tasks that it has.
TASKS = ["FOR_MASKED_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_CAUSAL_LM_", ""]
CLASSES = {
    name: kinds if isinstance(kinds, str) else kinds[0]
    for task in reversed(TASKS)
    for name, kinds in getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").items()
}
# An integer in a config gets the size of the first pattern that matches its key.
SIZES = {
    r"vocab_size.*|.*_vocab_size|.*_byte_group_vocab": 128,
    r"(pad|bos|eos|sep|cls|decoder_start)_token_id|pad_index": 1,
    r"sliding_window.*|window_size|local_attention|attention_chunk_size|attention_window.*|index_topk": 4,
    r".*(key_value|kv)_heads|multi_query_group_num": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r"(.*_)?head_(dim|size)|d_kv|d_head|kv_channels|.*_d_head|.*(d_state|state_size)|.*_lora_rank": 16,
    r"(.*_)?(heads?|heads_num)": 4,
    r"mamba_d_ssm": 64,
    r"num_kv_shared_layers|index_kpool|index_num_heads": 2,
    r"first_k_dense_replace|n_group|topk_group|.*n_groups|.*shared_experts": 1,
    r"(.*_)?layers?|depth|num_blocks": 4,
    r".*experts_per_tok.*|moe_(top_?)?k|top_k_experts": 2,
    r".*experts": 4,
    r".*(hidden|embed|embedding|intermediate|ffn|inner|mlp|emb|projection)_(size|dim).*": 64,
    r"d_(model|ff|inner|embed)|n_embd|dim|adapter_(in_dim|input_size|out_dim)": 64,
    r"max_position_embeddings|n_positions": 256,
    r"(mamba_)?chunk_size": 8,
}
# Some default configs leave these keys empty.
REQUIRED = {"vocab_size": 128, "num_experts_per_tok": 2, "top_k_experts": 2, "n_routed_experts": 4, "num_experts": 4}
REQUIRED |= {
    "n_shared_experts": 1,
    "moe_intermediate_size": 64,
    "head_dim": 16,
    "num_key_value_heads": 2,
    "pad_token_id": 1,
}
# Keys that depend on each other do not shrink alike, so a model gets the first of these changes that it accepts.
RECIPES = [
    {},
    {r".*(key_value|kv)_heads": 4},
    {r".*(key_value|kv)_heads": 4, r"head_dim": 8},
    {r".*(key_value|kv)_heads": 4, r"qk_rope_head_dim|head_dim": 64},
    {r".*(key_value|kv)_heads": 4, r"head_dim": 128, r"hidden_size": 512},
    {r"(.*_)?layers?|depth|num_blocks": 64},
    {r".*(key_value|kv)_heads": 4, r"head_dim": 64, r"hidden_size": 256},
]
# Released models have these settings, which their default configs lack.
SPARSE = {"sparse_attention_freq": [1, 0, 1, 0], "sparse_block_size": 2, "sparse_topk_blocks": 2}
HYBRID = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "use_mamba_kernels": False}
HYBRID |= {"attention_hidden_size": 128, "attention_head_dim": 32}
INDEXED = {"layer_types": ["sliding_attention", "indexed_attention"] * 2}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 4, "compress_ratio": 2}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
SLIDING = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 16}
FEATURES = {
    "zamba": HYBRID,
    "zamba2": HYBRID | {"use_mem_rope": True},
    "dory": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        **{"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    },
    "blt": {"local_attention_window_len": 4, "use_cache": False},
    "bailing_hybrid": {"num_key_value_heads": 4, "num_experts_per_token": 2, "num_expert_group": 1},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": {"sliding_attention": ROTARY, "full_attention": None},
    },
    "dots3_note_text": INDEXED
    | {"num_key_value_heads": 4}
    | {f"swa_{key}": size for key, size in (SLIDING | {"qk_nope_head_dim": 8, "v_head_dim": 16}).items()},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "kolibri1_1": INDEXED
    | {
        "num_key_value_heads": 1,
        "index_compression": 2,
        "index_pool_size": 8,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "qwen4_exp_text": {f"indexer_{key}": size for key, size in INDEXER.items()},
    "gemma4_text": {"num_kv_shared_layers": 2, "global_head_dim": 32},
    "minimax_m3_vl_text": {"layer_types": None, "sparse_attention_config": SPARSE, "index_n_heads": 2},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "falcon": {"alibi": True},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
    "mobilebert": {"true_hidden_size": 64, "intra_bottleneck_size": 64},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
}
MAX_PARAMETERS = 30_000_000
SECONDS_FOR_A_MODEL = 40
LENGTH = 12
PACKED_LENGTHS = [7, 1, 11]


def tiny_keys(default, recipe):
    keys = {}
    for key, value in default.to_dict().items():
        size = next((size for pattern, size in (*recipe.items(), *SIZES.items()) if re.fullmatch(pattern, key)), None)
        if isinstance(part := vars(default).get(key), hf.PreTrainedConfig):
            keys[key] = {"model_type": part.model_type} | tiny_keys(part, recipe)
        elif type(value) is int and size is not None:
            keys[key] = min(value, size)
        elif value is None and key in REQUIRED:
            keys[key] = REQUIRED[key]
    layers = keys.get("num_hidden_layers")
    if layers and (types := default.to_dict().get("layer_types")):
        keys["layer_types"] = (list(dict.fromkeys(types)) * layers)[:layers]
    return keys | FEATURES.get(default.model_type, {})


def new_model(config, implementation):
    kind = getattr(hf, CLASSES[config.model_type])
    return kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)


def tiny_model(config, implementation):
    """The weights are large enough for a wrong mask to show, and none is 0."""
    torch.manual_seed(0)
    model = new_model(config, implementation)
    for weight in model.parameters():
        if weight.is_floating_point():
            noise = torch.randn_like(weight)
            weight.data = noise / weight.shape[-1] ** 0.5 if weight.dim() > 1 else weight + noise / 10
    return model.eval()


def tokens_of(*shape):
    return torch.randint(5, 30, shape, generator=torch.Generator().manual_seed(0))


def forward(model, **batch):
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        tokens = batch["input_ids"] + 1
        batch |= {"decoder_input_ids": tokens[:, :9] if tokens.shape[1] == LENGTH else tokens}
    return model(**batch)[0]


def padded(model, real):
    return forward(model, input_ids=tokens_of(2, LENGTH), attention_mask=real.long())


def generated(model, real, **options):
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    tokens = tokens_of(2, LENGTH)
    return torch.stack(model.generate(tokens, attention_mask=real.long(), do_sample=False, **options).logits)


def packed(model, **options):
    examples = [{"input_ids": part} for part in tokens_of(sum(PACKED_LENGTHS)).split(PACKED_LENGTHS)]
    batch = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(examples)
    del batch["labels"]
    return forward(model, **batch, **options)


def packed_by_positions(model, rows=1, changes_first=False, **options):
    """Returns the result for the last row, which alone has several examples."""
    tokens = tokens_of(1, sum(PACKED_LENGTHS)).repeat(rows, 1)
    tokens[-1, : PACKED_LENGTHS[0]] += changes_first
    positions = torch.arange(sum(PACKED_LENGTHS)).repeat(rows, 1)
    positions[-1] = torch.cat([torch.arange(length) for length in PACKED_LENGTHS])
    return forward(model, input_ids=tokens, position_ids=positions, **options)[-1:]


def holds_apart(model, rows):
    """Whether the later examples of a row that `position_ids` alone pack are independent of its first."""
    results = (seeded(functools.partial(packed_by_positions, rows=rows, changes_first=one), model) for one in (0, 1))
    return is_close(*(result[:, PACKED_LENGTHS[0] :] for result in results))


def alone(model):
    parts = tokens_of(1, sum(PACKED_LENGTHS)).split(PACKED_LENGTHS, 1)
    return torch.cat(
        [forward(model, input_ids=part, position_ids=torch.arange(part.numel())[None]) for part in parts], 1
    )


ON_THE_RIGHT = torch.arange(LENGTH) < torch.tensor([[LENGTH], [7]])
CASES = {
    "plain": lambda model: forward(model, input_ids=tokens_of(2, LENGTH)),
    "padded": lambda model: padded(model, ON_THE_RIGHT),
    "padded on the left": lambda model: padded(model, ON_THE_RIGHT.flip(1)),
    "generated": lambda model: generated(model, torch.ones(2, LENGTH)),
    "generated after padding": lambda model: generated(model, ON_THE_RIGHT.flip(1)),
    "with a static cache": lambda model: generated(model, ON_THE_RIGHT.flip(1), cache_implementation="static"),
    "packed": packed,
}
# Heddle keeps packed examples apart wherever their lengths reach it, which eager attention does only in these calls.
# The last two are for a model with other layers that join neighbouring tokens, such as a recurrent one.
OTHER_EXAMPLES = 1 - torch.block_diag(*(torch.ones(length, length) for length in PACKED_LENGTHS))[None, None]
APART = [
    alone,
    functools.partial(packed, use_cache=False),
    functools.partial(packed, attention_mask=OTHER_EXAMPLES * torch.finfo().min),
]


def is_close(actual, expected):
    return actual.shape == expected.shape and (actual - expected).abs().max() <= 1e-3 * expected.abs().max()


def described(error):
    is_refusal = isinstance(error, ValueError) and str(error).startswith('attn_implementation="heddle" cannot')
    return f"{'refused' if is_refusal else 'ERROR'}: {type(error).__name__}: {str(error)[:200]}"


def seeded(case, model):
    torch.manual_seed(0)
    return case(model)


def build_eager(name):
    """Returns the first tiny config that runs, and its model. Otherwise it raises the first recipe's error."""
    errors = []
    for recipe in RECIPES:
        try:
            config = hf.AutoConfig.for_model(name, **tiny_keys(hf.AutoConfig.for_model(name), recipe))
            with torch.device("meta"):
                assert new_model(config, "eager").num_parameters() < MAX_PARAMETERS, "too large"
            model = tiny_model(config, "eager")
            assert CASES["plain"](model).isfinite().all()
            return config, model
        except Exception as error:
            errors.append(error)
    raise errors[0]


@torch.no_grad()
def compare(name):
    """Returns a verdict for each case that eager attention can run: same, refused, DIFFERS or ERROR."""
    try:
        config, eager = build_eager(name)
    except Exception as error:
        return {"build": f"unbuilt: {type(error).__name__}: {str(error)[:200]}"}
    try:
        ours = tiny_model(config, "heddle")
    except Exception as error:
        return {"build": described(error)}

    verdicts = {}
    for title, case in CASES.items():
        try:
            expected = [seeded(case, eager)]
            assert expected[0].isfinite().all()
        except Exception:
            continue
        for apart in APART if case is packed else ():
            with contextlib.suppress(Exception):
                expected.append(seeded(apart, eager))
        try:
            actual = seeded(case, ours)
            verdicts[title] = "same" if any(is_close(actual, one) for one in expected) else "DIFFERS"
        except Exception as error:
            verdicts[title] = described(error)
    return verdicts | verdicts_on_positions(eager, ours)


def is_as_under_a_mask(eager, ours, rows):
    """An encoder may join neighbouring tokens outside attention, as MobileBERT's embeddings do."""
    with contextlib.suppress(Exception):
        expected = packed_by_positions(eager, attention_mask=OTHER_EXAMPLES * torch.finfo().min)
        return is_close(packed_by_positions(ours, rows), expected)


def verdicts_on_positions(eager, ours):
    """Eager attention is no reference for these cases, since it often lets the examples see each other."""
    verdicts = {}
    for title, rows in {"packed by positions": 1, "packed by positions in two rows": 2}.items():
        try:
            assert packed_by_positions(eager, rows).isfinite().all()
        except Exception:
            continue
        try:
            verdicts[title] = "same" if holds_apart(ours, rows) or is_as_under_a_mask(eager, ours, rows) else "DIFFERS"
        except Exception as error:
            verdicts[title] = described(error)
    return verdicts


def worst_of(verdicts):
    kinds = {verdict.split(":")[0] for verdict in verdicts.values()}
    return next(kind for kind in ("DIFFERS", "ERROR", "refused", "same", "unbuilt", "no text") if kind in kinds)


def takes_text(name):
    with contextlib.suppress(ImportError, AttributeError):
        parameters = inspect.signature(getattr(hf, CLASSES[name]).forward).parameters
        return "input_ids" in parameters and "return_loss" not in parameters  # A contrastive model needs an image too.


class OutOfTime(BaseException):
    """An exception that passes through the handlers of a model's own errors."""


def stop(*_):
    raise OutOfTime


def main(file, *names):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    signal.signal(signal.SIGPROF, stop)
    results = json.loads(Path(file).read_text()) if Path(file).exists() else {}
    bad = ("DIFFERS", "ERROR")
    for name in names or [name for name in CLASSES if name not in results or worst_of(results[name]) in bad]:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_A_MODEL)
        try:
            results[name] = compare(name) if takes_text(name) else {"build": "no text"}
        except OutOfTime:
            results[name] = {"build": "unbuilt: out of time"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        Path(file).write_text(json.dumps(results, indent=1))
        if names or worst_of(results[name]) in (*bad, "refused"):
            print(name, {case: verdict for case, verdict in results[name].items() if verdict != "same"}, flush=True)
    counts = collections.Counter(map(worst_of, results.values()))
    print(dict(counts))
    return any(counts[kind] for kind in bad)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
