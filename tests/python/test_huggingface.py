"""`attn_implementation="heddle"` against `transformers`' eager attention."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint

import heddle
import transformers_sweep as sweep
from heddle import huggingface

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": None}
DECODERS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 5},
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
}
LOCAL = {"local_attention": 6, "global_attn_every_n_layers": 2, "pad_token_id": 0}
MODELS = {name: (hf.AutoModelForCausalLM, sizes) for name, sizes in DECODERS.items()} | {
    "bert": (hf.AutoModelForMaskedLM, SIZES),
    "modernbert": (hf.AutoModelForMaskedLM, SIZES | LOCAL),
    "bart": (hf.AutoModelForSeq2SeqLM, {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}),
}


def both_models(name, device):
    kind, sizes = MODELS[name]
    models = []
    for implementation in ("heddle", "eager"):
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(name, vocab_size=50, initializer_range=0.2, **sizes)
        models.append(kind.from_config(config, attn_implementation=implementation).to(device).eval())
    return models


def assert_same_step(models, batch):
    losses = [model(**batch).loss for model in models]
    ours, theirs = (
        torch.cat([one.flatten() for one in torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)])
        for loss, model in zip(losses, models, strict=True)
    )
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.fixture
def masks(monkeypatch):
    """The mask that each call of `attention` got."""
    seen = []

    def spy(query, key, value, mask, *arguments, **options):
        seen.append(mask)
        return heddle.attention(query, key, value, mask, *arguments, **options)

    monkeypatch.setattr(huggingface, "attention", spy)
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_has_eagers_loss_and_gradients_without_a_dense_mask(device, masks, name):
    tokens = torch.randint(3, 50, (3, 20), device=device)
    real = torch.arange(20, device=device) < torch.tensor([[20], [13], [4]], device=device)
    batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.masked_fill(~real, -100)}
    assert_same_step(both_models(name, device), batch)
    assert {mask.shape for mask in masks if mask is not None} == {(3, 1, 1, 20)}


def test_left_padding_gives_eagers_logits_at_every_position(device):
    tokens = torch.randint(3, 50, (3, 20), device=device)
    real = torch.arange(20, device=device) >= torch.tensor([[0], [7], [20]], device=device)
    for name in ("llama", "mistral", "gpt_oss", "bert"):
        ours, theirs = (model(tokens, attention_mask=real.long()).logits for model in both_models(name, device))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_a_loss_that_reads_padding_has_the_true_gradient_of_eagers_loss(monkeypatch, name, side):
    """A token that sees no key has scores that eager's mask rounds away, but that autograd still differentiates."""
    ours, theirs = both_models(name, "cpu")
    tokens, real = torch.randint(3, 50, (2, 20)), torch.arange(20) < torch.tensor([[20], [9]])
    batch = {"input_ids": tokens, "attention_mask": (real.flip(1) if side == "left" else real).long(), "labels": tokens}
    loss, softmax = theirs(**batch).loss, torch.nn.functional.softmax

    def with_constant_masked_scores(scores, **options):
        return softmax(scores.where(scores > torch.finfo().min, scores.detach()), **options)

    monkeypatch.setattr(torch.nn.functional, "softmax", with_constant_masked_scores)
    assert theirs(**batch).loss == loss
    assert_same_step([ours, theirs], batch)


@pytest.mark.parametrize("name", DECODERS)
def test_packed_rows_take_the_packed_kernel(device, masks, name):
    tokens = torch.randint(3, 50, (2, 20), device=device)
    positions = torch.tensor([[*range(12), *range(8)], [*range(20)]], device=device)
    models, layout = both_models(name, device), {"position_ids": positions, "use_cache": False}
    if not models[1](tokens, **layout).logits[0, 12:].allclose(models[1](tokens[:1, 12:]).logits[0], atol=1e-3):
        pytest.skip(f"does not apply: this transformers lets {name}'s packed sequences see each other")
    assert_same_step(models, {"input_ids": tokens, "labels": tokens} | layout)
    assert not masks


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_generation_gives_eagers_tokens(device, name, padded, cache):
    tokens = torch.randint(3, 50, (2, 7), device=device)
    real = torch.arange(7, device=device) >= torch.tensor([[0], [4 * padded]], device=device)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, theirs = (
        model.generate(tokens, attention_mask=real.long(), **options) for model in both_models(name, device)
    )
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize(
    "request_",
    [
        {"attention_mask": None},
        {"attention_mask": torch.tensor([[0, 1, 1, 1, 1, 1, 1, 1]])},
        {"attention_mask": None, "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5]])},
        {"attention_mask": None, "or_mask_function": lambda batch, head, query, key: key == 2},
    ],
)
def test_code_that_reads_a_mask_finds_eagers(request_):
    def masks():
        configs = (hf.MistralConfig(sliding_window=3, attn_implementation=name) for name in ("heddle", "eager"))
        create, rest = hf.masking_utils.create_sliding_window_causal_mask, dict(request_)
        padding = rest.pop("attention_mask")
        return [create(config, torch.ones(1, 8, 4), padding, None, **rest) for config in configs]

    for read in (
        lambda mask: torch.ones(8, 8) + mask,
        lambda mask: mask[:, :, -2:] < 0,
        lambda mask: mask[:, :, -2:, :] < 0,
        lambda mask: mask[:, :, 3:, :][:, :, 1:, :] < 0,
        lambda mask: mask[:, :, 1:, 1:] < 0,
        lambda mask: (mask[:, :, -2:, :].fill_(1), mask.clone())[1],
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: mask.to("cpu").bool(),
        lambda mask: mask.to(torch.float64) * 2,
    ):
        assert torch.equal(*map(read, masks()))

    ours, theirs = masks()
    heads = torch.randn(3, 1, 2, 8, 4)
    for _ in range(2):
        torch.testing.assert_close(huggingface.attend(None, *heads, ours), huggingface.attend(None, *heads, theirs))
        ours[..., 7] = theirs[..., 7] = 0


def test_code_that_reads_a_mask_after_a_layer_finds_the_layers_packing():
    mask = hf.masking_utils.create_causal_mask(
        hf.LlamaConfig(attn_implementation="heddle"), torch.ones(1, 4, 2), None, None
    )
    huggingface.attend(None, *torch.randn(3, 1, 2, 4, 8), mask, position_ids=torch.tensor([[0, 1, 0, 1]]))
    assert (mask == 0)[0, 0].equal(torch.block_diag(*torch.ones(2, 2, 2)).tril().bool())


def test_a_position_bias_joins_the_mask():
    heads, bias = torch.randn(3, 2, 2, 5, 8), torch.randn(1, 2, 5, 5)
    real = torch.arange(5) < torch.tensor([5, 3]).view(2, 1, 1, 1)
    output, _ = huggingface.attend(None, *heads, real, position_bias=bias)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, bias.masked_fill(~real, -torch.inf))
    torch.testing.assert_close(output, expected.transpose(1, 2))


def test_a_compiled_model_has_eagers_loss_and_gradients():
    ours, theirs = both_models("gemma2", "cpu")
    ours.compile(backend="aot_eager")
    tokens = torch.randint(3, 50, (2, 20))
    assert_same_step([ours, theirs], {"input_ids": tokens, "labels": tokens})


def test_a_static_cache_generates_from_one_compiled_graph():
    ours, theirs = both_models("mistral", "cpu")
    tokens = torch.randint(3, 50, (2, 7))
    options = {"attention_mask": (tokens > 0).long(), "max_new_tokens": 4, "cache_implementation": "static"}
    compiled = hf.CompileConfig(fullgraph=True, backend="eager", mode=None)
    compiled._compile_all_devices = True
    torch.compiler.reset()
    assert ours.generate(tokens, compile_config=compiled, **options).equal(theirs.generate(tokens, **options))
    assert hasattr(ours, "_compiled_call")


@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_a_forward_pass_compiles_as_one_graph(name):
    ours, theirs = both_models(name, "cpu")
    torch.compiler.reset()
    ours.compile(backend="eager", fullgraph=True)
    tokens = torch.randint(3, 50, (2, 20))
    layout = {"position_ids": torch.arange(20)[None] % 12, "use_cache": False} if name in DECODERS else {}
    assert_same_step([ours, theirs], {"input_ids": tokens, "labels": tokens} | layout)


def flattened(examples, device, **options):
    batch = hf.DataCollatorWithFlattening(**options)([{"input_ids": example} for example in examples])
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"return_flash_attn_kwargs": True}) for name in ("llama", "gemma2", "gpt_oss", "modernbert")),
        ("llama", {}),
        ("mistral", {"return_seq_idx": True}),
    ],
)
def test_flattened_examples_are_each_as_if_alone(device, masks, name, options):
    ours, theirs = (model.train() for model in both_models(name, device))
    examples = torch.randint(3, 50, (19,)).split([7, 1, 11])
    expected = torch.cat([theirs(example[None].to(device)).logits for example in examples], 1)
    torch.testing.assert_close(ours(**flattened(examples, device, **options)).logits, expected, rtol=1e-3, atol=1e-3)
    assert not masks


@pytest.mark.parametrize("name", ["doge", "gpt_bigcode"])
def test_examples_stay_apart_in_layers_that_read_their_mask_or_get_no_positions(name):
    config, eager = sweep.build_eager(name)
    batch = flattened(sweep.tokens_of(19).split(sweep.PACKED_LENGTHS), "cpu")
    assert sweep.is_close(sweep.tiny_model(config, "heddle")(**batch).logits, sweep.alone(eager))


def tiny(name):
    try:
        config, _ = sweep.build_eager(name)
    except (KeyError, ValueError):
        pytest.skip(f"does not apply: this transformers cannot build a tiny {name}")
    return sweep.tiny_model(config, "heddle")


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa", "qwen2_vl", "distilbert", "layoutlm"])
def test_positions_alone_hold_examples_apart_in_a_model_that_leaves_them_out_of_its_masks(name):
    model = tiny(name)
    assert sweep.holds_apart(model, rows=1)
    assert sweep.is_close(sweep.packed_by_positions(model), sweep.packed(model))
    try:
        assert sweep.holds_apart(model, rows=2)
    except ValueError as error:
        assert name in ("deepseek_v32", "glm_moe_dsa") and "chooses its keys across packed examples" in str(error)


def test_positions_that_never_change_mark_no_examples():
    model, tokens = tiny("distilbert"), sweep.tokens_of(1, 6)
    given = {"position_ids": torch.zeros_like(tokens)}
    assert sweep.is_close(model(tokens, **given)[0], model(tokens, attention_mask=torch.ones_like(tokens), **given)[0])


def test_multimodal_positions_pack_where_all_their_axes_go_back():
    model, tokens = tiny("qwen2_vl"), sweep.tokens_of(1, 12)
    with_image = torch.tensor([[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]])[:, None]
    expected = torch.cat([model(part, position_ids=with_image).logits for part in tokens.chunk(2, 1)], 1)
    assert sweep.is_close(model(tokens, position_ids=with_image.repeat(1, 1, 2)).logits, expected)


@pytest.mark.filterwarnings("ignore:.* has its own attention")
def test_a_model_with_its_own_attention_packs_by_its_mask_or_is_refused():
    model = tiny("gpt_neo")
    assert sweep.is_close(sweep.packed_by_positions(model, use_cache=False), sweep.alone(model))
    for refused in (model, tiny("bloom")):
        with pytest.raises(ValueError, match="cannot keep packed examples apart"):
            sweep.packed(refused)


def test_a_model_that_loses_the_packing_is_refused():
    model = tiny("dpr")
    with pytest.raises(ValueError, match="cannot keep packed examples apart in DPRQuestionEncoder"):
        sweep.packed_by_positions(model)
    tokens = sweep.tokens_of(1, 5)
    assert model(tokens, position_ids=torch.arange(5)[None])[0].equal(model(tokens)[0])


STATED_PACKINGS = {
    "lengths and positions": {"return_flash_attn_kwargs": True},
    "lengths": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "numbers": {"return_seq_idx": True, "return_position_ids": False},
}


@pytest.mark.filterwarnings("ignore:.* has its own attention")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("packing", STATED_PACKINGS)
@pytest.mark.parametrize("name", ["bloom", "dpr"])
def test_a_model_that_loses_a_collators_keywords_is_refused(name, packing, is_compiled):
    model, tokens = tiny(name), sweep.tokens_of(19)
    if is_compiled:
        torch.compiler.reset()
        model.compile(backend="eager")

    def run(examples, **more):
        batch = flattened(examples, "cpu", **STATED_PACKINGS[packing])
        del batch["labels"]
        return model(**batch, **more)[0]

    assert sweep.is_close(run([tokens]), model.forward(tokens[None])[0])
    for more in ({}, {"attention_mask": torch.ones(1, 19)}):
        with pytest.raises((ValueError, RuntimeError), match="cannot keep packed examples apart"):
            run(tokens.split(sweep.PACKED_LENGTHS), **more)


def test_numbers_keep_examples_apart_in_compiled_layers_and_are_refused_beside_a_mask():
    ours, theirs = both_models("llama", "cpu")
    examples = torch.randint(3, 50, (19,)).split([7, 1, 11])
    batch = flattened(examples, "cpu", **STATED_PACKINGS["numbers"])
    with pytest.raises(ValueError, match="cannot keep packed examples apart"):
        ours(**batch, attention_mask=torch.ones(1, 19))
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.compile(backend="eager")
    expected = torch.cat([theirs(example[None]).logits for example in examples], 1)
    torch.testing.assert_close(ours(**batch).logits, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_collators_lengths_keep_examples_apart_in_one_compiled_graph(is_checkpointed):
    config = hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    model = sweep.tiny_model(config, "heddle").train()
    expected = sweep.alone(model)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    torch.compiler.reset()
    model.compile(backend="eager", fullgraph=True)
    assert sweep.is_close(sweep.packed(model, use_cache=False), expected)


@pytest.mark.parametrize(("name", "use_cache"), [("gpt_bigcode", True), ("doge", True), ("qwen2_vl", False)])
def test_a_compiled_model_whose_masks_lack_the_packing_refuses_it(name, use_cache):
    model = tiny(name)
    torch.compiler.reset()
    model.compile(backend="eager")
    with pytest.raises(RuntimeError, match="cannot pack by position_ids alone"):
        sweep.packed_by_positions(model, use_cache=use_cache)


def test_a_checkpointed_layer_takes_packed_examples_in_one_compiled_graph():
    heads, starts = torch.randn(3, 1, 2, 4, 8, requires_grad=True), torch.tensor([0, 1, 4], dtype=torch.int32)

    def layer(heads):
        return huggingface.attend(None, *heads, cu_seq_lens_q=starts, cu_seq_lens_k=starts)[0]

    compiled = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(heads), layer(heads))


def test_packing_that_cannot_be_followed_is_refused():
    examples = torch.randint(3, 50, (19,)).split([7, 1, 11])
    with pytest.raises(ValueError, match="belongs to an encoder-decoder"):
        both_models("bart", "cpu")[0](**flattened(examples, "cpu", return_flash_attn_kwargs=True))
    llama = both_models("llama", "cpu")[0]
    with pytest.raises(RuntimeError, match="must end with the token count"):
        llama(**flattened(examples[:2], "cpu", return_flash_attn_kwargs=True) | flattened(examples, "cpu"))
    batch = flattened(examples, "cpu")
    torch.compiler.reset()
    torch._dynamo.maybe_mark_dynamic(batch["input_ids"], 1)
    with pytest.raises(RuntimeError, match="cannot pack by position_ids alone"):
        torch.compile(llama, backend="eager")(**batch)


@pytest.mark.parametrize("use_cache", [False, True])
def test_examples_that_recurrent_layers_would_join_are_refused(use_cache):
    model = sweep.tiny_model(sweep.build_eager("qwen3_5_text")[0], "heddle")
    examples = torch.randint(3, 30, (19,)).split([7, 1, 11])
    with pytest.raises(ValueError, match="in recurrent layers by position_ids alone"):
        model(**flattened(examples, "cpu"), use_cache=use_cache)
    assert model(**flattened(examples[:1], "cpu"), use_cache=use_cache).loss.isfinite()


def test_keys_that_a_layer_chooses_across_packed_examples_are_refused():
    heads, starts = torch.randn(3, 1, 2, 4, 8), torch.tensor([0, 2, 4], dtype=torch.int32)
    packed = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    causal = torch.ones(1, 1, 4, 4).tril().bool()
    within = causal & torch.block_diag(*torch.ones(2, 2, 2)).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, within).transpose(1, 2)
    for mask in (causal, within):
        torch.testing.assert_close(huggingface.attend(None, *heads, mask, **packed)[0], expected)
    indices = torch.tensor([[[0, 0], [0, 1], [0, 2], [1, 3]]])
    for choice in ({"indices": indices}, {"attention_mask": huggingface.selected(indices, 4).float().log()}):
        with pytest.raises(ValueError, match="chooses its keys across packed examples"):
            huggingface.attend(None, *heads, **choice, **packed)


def test_an_unknown_keyword_is_refused_unless_it_is_none():
    ours, theirs = both_models("llama", "cpu")
    tokens = torch.randint(3, 50, (1, 5))
    with pytest.raises(ValueError, match=r'LlamaAttention, which passes the keyword `routes`.*="eager"'):
        ours(tokens, routes=tokens)
    usual = {"token_type_ids": tokens * 0, "num_items_in_batch": 4, "output_hidden_states": True, "routes": None}
    usual |= {"assistant_masks": tokens % 2, "completion_mask": tokens % 2}
    assert_same_step([ours, theirs], {"input_ids": tokens, "labels": tokens} | usual)


@pytest.mark.parametrize("name", ["mistral", "bert"])
def test_the_weights_are_eagers(device, name):
    tokens = torch.randint(3, 50, (2, 9), device=device)
    ours, theirs = (model(tokens, output_attentions=True).attentions for model in both_models(name, device))
    assert len(ours) == 2
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "is_causal"), [("llama", False), ("bert", True)])
def test_is_causal_acts_as_under_eager_attention(name, is_causal):
    tokens = torch.randint(3, 50, (2, 9))
    batch = {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens, "is_causal": is_causal}
    assert_same_step(both_models(name, "cpu"), batch)


def test_a_causal_layer_without_a_mask_gets_the_band_that_it_states():
    heads = torch.randn(3, 1, 2, 6, 8)
    output, _ = huggingface.attend(None, *heads, None, is_causal=True, sliding_window=2)
    band = torch.ones(6, 6).tril().triu(-1).bool()
    torch.testing.assert_close(output, torch.nn.functional.scaled_dot_product_attention(*heads, band).transpose(1, 2))


def test_chosen_keys_hide_the_others():
    heads, indices = torch.randn(3, 1, 2, 3, 8), torch.tensor([[[0, -1], [0, 2], [1, 1]]])
    output, _ = huggingface.attend(None, *heads, None, indices=indices)
    chosen = torch.tensor([[1, 0, 0], [1, 0, 1], [0, 1, 0]]).bool()
    torch.testing.assert_close(output, torch.nn.functional.scaled_dot_product_attention(*heads, chosen).transpose(1, 2))


def test_a_model_with_its_own_attention_says_so():
    with pytest.warns(UserWarning, match="BloomForCausalLM has its own attention"):
        model = hf.AutoModelForCausalLM.from_config(hf.BloomConfig(vocab_size=8), attn_implementation="heddle")
    assert model.config._attn_implementation == "eager"


OWN_ATTENTION = ["bloom", "xglm", "mpt", "mpnet", "roformer", "gpt_neo"]
COMMON = ["qwen3", "qwen3_5_text", "gemma3_text", "gemma4_text", "phi3", "gpt2", "roberta", "t5", "deepseek_v32"]


@pytest.mark.filterwarnings("ignore:.* has its own attention")
@pytest.mark.parametrize("name", OWN_ATTENTION + COMMON)
def test_a_family_equals_eager_attention(name):
    verdicts = sweep.compare(name)
    verdicts = {case: verdict for case, verdict in verdicts.items() if not case.startswith("packed")}
    assert set(verdicts.values()) == {"same"} and len(verdicts) >= 3, verdicts


def test_a_choice_of_blocks_is_followed_or_refused():
    assert sweep.worst_of(sweep.compare("minimax_m3_vl_text")) in ("same", "refused")
    with pytest.raises(ValueError, match="passes the keyword `block_indices`"):
        huggingface.attend(None, *torch.randn(3, 1, 2, 3, 8), None, block_indices=torch.zeros(1, 2, 3, 1))


def test_an_older_transformers_is_named_at_import(tmp_path):
    (tmp_path / "transformers-5.3.0.dist-info").mkdir()
    (tmp_path / "transformers-5.3.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 5.3.0\n")
    code = f"import sys; sys.path[:] = {[str(tmp_path), *sys.path]}; import heddle; heddle.attention"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "are not available: transformers>=5.4 is required" in done.stderr
