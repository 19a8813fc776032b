"""`heddle.accelerate` against the model that it was given."""

import copy
import io
import json

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from transformers.models.qwen3 import modeling_qwen3

import heddle

VOCABULARY = 67
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
LOCAL = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
CAPPED = {"final_logit_softcapping": 2.0}
DELTA = {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")} | {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "global_head_dim": 32}
SHARED = {"num_hidden_layers": 4, "layer_types": LOCAL["layer_types"] * 2, "num_kv_shared_layers": 2}
ALL = {"norm", "rotary", "mlp", "linear_cross_entropy"}
# Each family's settings, and the operators that a training step must reach.
FAMILIES = {
    "llama": (DECODER | {"mlp_bias": True}, ALL),
    "mistral": (DECODER | {"sliding_window": 5}, ALL),
    "qwen2": (DECODER, ALL),
    "qwen3": (DECODER | {"tie_word_embeddings": True}, ALL),
    "qwen3_5_text": (DECODER | DELTA, ALL | {"delta"}),
    "smollm3": (DECODER | {"no_rope_layers": [1, 0]}, ALL),
    "phi3": (DECODER | {"partial_rotary_factor": 0.5}, ALL),
    "olmo3": (DECODER | LOCAL, ALL),
    "gemma2": (DECODER | LOCAL | CAPPED | {"attn_logit_softcapping": 0.5}, ALL),
    "gemma3_text": (DECODER | LOCAL, ALL),
    "gemma4_text": (DECODER | LOCAL | CAPPED | PER_LAYER | SHARED, ALL),
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 4}, ALL - {"rotary"}),
    "bert": (SIZES, {"norm"}),
    "roberta": (SIZES, {"norm"}),
    "xlm-roberta": (SIZES, {"norm"}),
    "distilbert": ({"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}, {"norm", "mlp"}),
    "modernbert": (SIZES | {"local_attention": 6}, ALL - {"linear_cross_entropy"}),
}


def make_model(family="qwen3", device="cpu", **settings):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = hf.AutoConfig.for_model(family, **tokens, **FAMILIES[family][0] | settings)
    kind = hf.AutoModelForMaskedLM if "bert" in family else hf.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(device).eval()


def both_models(family="qwen3", device="cpu"):
    return heddle.accelerate(make_model(family, device)), make_model(family, device)


def make_batch(device="cpu"):
    tokens = torch.randint(1, VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(24) < torch.tensor([[24], [17]])
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def with_lora(model, **options):
    torch.manual_seed(2)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


def assert_near(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
    assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm()


def assert_same_step(models, batch, tolerance=1e-4):
    outputs = [model(**batch) for model in models]
    assert_near(*(one.loss for one in outputs), tolerance)
    assert_near(*(gradient(model, one.loss) for model, one in zip(models, outputs, strict=True)), tolerance)
    assert_near(*(one.logits for one in outputs), tolerance)


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of a Heddle function, by a word of the function's name."""
    seen = {}

    def watch(owner, name, word):
        function = getattr(owner, name)

        def watched(*arguments, **keywords):
            seen.setdefault(word, []).append(keywords)
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)

    parts = heddle.acceleration
    watch(parts.layers, "fused_rms_norm", "norm")
    watch(parts.layers, "fused_layer_norm", "norm")
    watch(parts.layers, "fused_mlp", "mlp")
    watch(parts.linear, "fused_linear", "linear")
    watch(parts.attention, "apply_rotary", "rotary")
    watch(parts.attention, "gated_delta_rule", "delta")
    watch(parts.loss, "linear_cross_entropy", "linear_cross_entropy")
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_before_on_heddles_operators(family, device, calls):
    models = both_models(family, device)
    calls.clear()
    assert_same_step(models, make_batch(device))
    assert calls.keys() == FAMILIES[family][1]
    assert models[0].config._attn_implementation == "heddle"
    assert list(models[0].state_dict()) == list(models[1].state_dict())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_5_text", "gpt2"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_under_autocast_it_is_as_exact_as_the_models_own_code(family, weights, lora, device):
    models = [model.to(weights) for model in both_models(family, device)]
    models = [with_lora(model) for model in models] if lora else models
    exact, batch = copy.deepcopy(models[1]).float(), make_batch(device)
    expected = gradient(exact, exact(**batch).loss)
    with torch.autocast(device, torch.bfloat16):
        outputs = [model(**batch) for model in models]
    ours, theirs = (gradient(model, one.loss).float() - expected for model, one in zip(models, outputs, strict=True))
    assert ours.norm() <= 2 * theirs.norm()
    assert outputs[0].logits.dtype == outputs[1].logits.dtype


def test_mixed_types_outside_autocast_are_left_to_the_module():
    models = both_models()
    hidden = torch.randn(3, 32).bfloat16()
    torch.testing.assert_close(*(model.model.norm(hidden) for model in models), rtol=0, atol=0)


def test_a_model_with_a_vision_tower_gets_its_text_model_changed(capsys, calls):
    text = DECODER | LOCAL | CAPPED | {"vocab_size": VOCABULARY}
    config = hf.Gemma3Config(text_config=text, vision_config=SIZES | {"image_size": 8, "patch_size": 4})
    plain = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model = heddle.accelerate(copy.deepcopy(plain))
    assert "1 SiglipVisionModel: Heddle does not have that family" in capsys.readouterr().err
    calls.clear()
    assert_same_step((model, plain), make_batch() | {"token_type_ids": torch.zeros(2, 24, dtype=torch.long)})
    assert calls.keys() == ALL
    assert model.config.vision_config._attn_implementation == plain.config.vision_config._attn_implementation


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "gemma4_text"])
def test_it_generates_the_same_tokens(family, device):
    batch = {name: tensor.flip(1) for name, tensor in make_batch(device).items() if name != "labels"}
    ours, theirs = (model.generate(**batch, max_new_tokens=4, do_sample=False) for model in both_models(family, device))
    assert ours.equal(theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_same_dropout(reentrant, device):
    model, gradients = with_lora(heddle.accelerate(make_model(device=device)), lora_dropout=0.5).train(), []
    for _ in range(2):
        torch.manual_seed(3)
        gradients.append(gradient(model, model(**make_batch(device)).loss))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    assert_near(*gradients)


def make_packed_batch(**options):
    """Returns two examples, and their batch."""
    examples = make_batch()["input_ids"][:1].split([10, 14], 1)
    batch = hf.DataCollatorWithFlattening(**options)([{"input_ids": one[0]} for one in examples])
    return examples, {name: value for name, value in batch.items() if name != "labels"}


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "qwen3_5_text"])
def test_examples_that_are_packed_by_positions_alone_stay_apart(family):
    model, plain = both_models(family)
    examples, batch = make_packed_batch()
    alone = [plain(one, position_ids=torch.arange(one.numel())[None]).logits for one in examples]
    assert_near(model(**batch).logits, torch.cat(alone, 1))


@pytest.mark.parametrize("last", [0, 1, 18])
@pytest.mark.parametrize("layout", ["padded", "position_ids", "seq_idx", "flash_attn_kwargs"])
def test_layers_that_share_keys_get_the_masks_options(layout, last, monkeypatch):
    model, plain = both_models("gemma4_text")
    if layout == "padded":
        batch = {name: tensor.flip(1) for name, tensor in make_batch().items() if name != "labels"}
        expected = plain(**batch).logits[:, -last:]
    else:
        examples, batch = make_packed_batch(**{f"return_{layout}": True})
        expected = torch.cat([plain(one).logits for one in examples], 1)[:, -last:]
    monkeypatch.setattr(heddle.huggingface_mask.Mask, "as_tensor", lambda _: pytest.fail("a dense mask was built"))
    direct = model(**batch, logits_to_keep=last).logits
    assert_near(direct, expected)
    model.train().gradient_checkpointing_enable()
    recomputed = model(**batch, logits_to_keep=last).logits
    assert_near(*(gradient(model, logits.square().mean()) for logits in (recomputed, direct)))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_attention_weights_train_as_before_under_gradient_checkpointing(family):
    dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0) if family == "gpt2" else {}
    models = heddle.accelerate(make_model(family, **dropout)), make_model(family, **dropout)
    models[0].train().gradient_checkpointing_enable()
    outputs = [model(make_batch()["input_ids"], output_attentions=True) for model in models]
    assert_near(*(torch.stack(one.attentions) for one in outputs))
    losses = (torch.stack(one.attentions).square().sum() + one.logits.mean() for one in outputs)
    assert_near(*map(gradient, models, losses))


@pytest.mark.parametrize("family", ["llama", "modernbert"])
def test_a_config_that_asks_for_attention_weights_keeps_eager_attention(family, tmp_path, capsys):
    model = heddle.accelerate(make_model(family, output_attentions=True))
    assert "its config has output_attentions" in capsys.readouterr().err
    assert len(model(**make_batch()).attentions) == 2
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["output_attentions"]


def test_copies_and_saved_files_are_the_same_model(tmp_path, calls):
    model, plain = both_models()
    model.save_pretrained(tmp_path / "ours")
    plain.save_pretrained(tmp_path / "theirs")
    for file in (tmp_path / "theirs").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    assert json.loads((tmp_path / "ours/config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]

    pickled = io.BytesIO()
    torch.save(model, pickled)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]
    nn.init.zeros_(model.model.norm.weight)
    for one in copies:
        calls.clear()
        assert_same_step((one, plain), make_batch())
        assert calls.keys() == ALL


def test_a_compiled_model_is_one_graph():
    model, plain = both_models()
    assert_same_step((torch.compile(model, backend="eager", fullgraph=True), plain), make_batch())


def test_it_says_what_it_changed_and_leaves_the_rest_as_it_was(capsys):
    model = make_model()
    state = torch.get_rng_state()
    for _ in range(2):
        assert heddle.accelerate(model) is model
        assert capsys.readouterr().err.splitlines() == [
            "heddle.accelerate changed",
            "  1 Qwen3ForCausalLM: loss",
            "  1 Qwen3Model: attention",
            "  2 Qwen3Attention: rotary positions",
            "  9 Qwen3RMSNorm: norm",
            "  2 Qwen3MLP: MLP",
        ]
    assert torch.get_rng_state().equal(state)
    assert type(make_model().model.norm) is modeling_qwen3.Qwen3RMSNorm


def test_another_family_is_left_alone_and_anything_else_is_refused(capsys):
    model = heddle.accelerate(hf.GPTNeoXModel(hf.GPTNeoXConfig(vocab_size=9, **SIZES)))
    assert "changed nothing\nand left alone\n  1 GPTNeoXModel: Heddle does not have" in capsys.readouterr().err
    assert model.config._attn_implementation == "sdpa"
    with pytest.raises(TypeError, match="takes a model of transformers, but got a Linear"):
        heddle.accelerate(nn.Linear(2, 2))


class DoubledLinear(nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


class DoubledNorm(modeling_qwen3.Qwen3RMSNorm):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


class QuantizedWeight(nn.Parameter):
    pass


def doubling_hook(_module, _inputs, output):
    return 2 * output


def own_loss(logits, labels, **_keywords):
    return logits.square().mean()


def mlp_of(model):
    return model.model.layers[0].mlp


CHANGES = {
    "hook": (lambda model: mlp_of(model).up_proj.register_forward_hook(doubling_hook), "has hooks"),
    "activation's hook": (lambda model: mlp_of(model).act_fn.register_forward_hook(doubling_hook), "has hooks"),
    "head's hook": (lambda model: model.lm_head.register_forward_hook(doubling_hook), "has hooks"),
    "linear subclass": (lambda model: setattr(mlp_of(model).up_proj, "__class__", DoubledLinear), "DoubledLinear"),
    "norm subclass": (lambda model: setattr(model.model.norm, "__class__", DoubledNorm), "subclass of Qwen3RMSNorm"),
    "wrapped": (lambda model: setattr(model.model.norm, "forward", torch.tanh), "has been wrapped"),
    "activation": (lambda model: setattr(mlp_of(model), "act_fn", nn.Tanh()), "its activation"),
    "quantized": (lambda model: setattr(mlp_of(model).up_proj.weight, "__class__", QuantizedWeight), "quantized"),
    "loss": (lambda model: setattr(model, "loss_function", own_loss), "a loss function of its own"),
}


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_what_it_does_not_recognise_runs_as_it_is(name, is_later, capsys):
    change, reason = CHANGES[name]
    models = both_models() if is_later else (make_model(), make_model())
    for model in models:
        change(model)
    if not is_later:
        heddle.accelerate(models[0])
        assert reason in capsys.readouterr().err.split("left alone")[1]
    assert_same_step(models, make_batch())


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("name", ["Qwen3RMSNorm.forward", "Qwen3MLP.forward", "apply_rotary_pos_emb"])
def test_patched_code_fails_its_check_and_runs_as_it_is(name, is_later, monkeypatch, capsys):
    models = both_models() if is_later else (make_model(), make_model())
    owner = getattr(modeling_qwen3, name.split(".")[0]) if "." in name else modeling_qwen3
    own = getattr(owner, name.split(".")[-1])
    monkeypatch.setattr(owner, name.split(".")[-1], lambda first, second, *rest: own(first, second + 0.01, *rest))
    if not is_later:
        heddle.accelerate(models[0])
        assert "its results differ from Heddle's" in capsys.readouterr().err
    assert_same_step(models, make_batch())


def test_rotary_tables_with_unequal_halves_are_left_to_the_model():
    models = both_models()
    for model in models:
        model.model.rotary_emb.register_forward_hook(
            lambda _module, _inputs, tables: [one.cumsum(2) / 8 for one in tables]
        )
    assert_same_step(models, make_batch())


@pytest.mark.parametrize("is_later", [False, True])
def test_lora_is_fused_whether_it_comes_before_or_after(is_later, device, calls):
    model = make_model(device=device)
    model = with_lora(heddle.accelerate(model)) if is_later else heddle.accelerate(with_lora(model))
    assert_same_step((model, with_lora(make_model(device=device))), make_batch(device))
    calls.clear()
    model(**make_batch(device))
    assert [one["expand_lora_down"].shape for one in calls["mlp"]] == [(8, 32)] * 2
    assert [one["lora_down"].shape[0] for one in calls["linear"]] == [4] * 8
    assert "linear_cross_entropy" in calls


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"up_proj": 2}},
        {"lora_bias": True},
        {"target_modules": ["gate_proj", "q_proj", "lm_head"]},
        {"modules_to_save": ["lm_head", "post_attention_layernorm"]},
        {"trainable_token_indices": [3, 5]},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kinds_of_lora_give_pefts_results(options):
    assert_same_step([with_lora(model, **options) for model in both_models()], make_batch())


def test_adapters_can_be_switched_off_merged_and_combined():
    models = [with_lora(model) for model in both_models()]

    def assert_same_logits(**keywords):
        assert_near(*(model(make_batch()["input_ids"], **keywords).logits for model in models))

    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_same_logits()
    for model in models:
        torch.manual_seed(4)
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
        model.base_model.set_adapter(["default", "other"])
        model.eval()
    assert_same_step(models, make_batch())
    for model in models:
        model.set_adapter("other")
    assert_same_logits(adapter_names=["default", "__base__"])
    for model in models:
        model.merge_adapter()
    assert_same_logits()
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_same_logits()
    models = [model.merge_and_unload() for model in models]
    assert_same_logits()


def test_loras_dropout_is_drawn_for_each_layer_and_only_in_training(calls):
    models = [with_lora(model, lora_dropout=0.25) for model in both_models()]
    assert_same_step(models, make_batch())
    calls.clear()
    models[0].train()(**make_batch())
    assert [one["lora_dropout_p"] for one in calls["linear"]] == [0.25] * 14


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_logits_that_nobody_reads_are_not_computed(family):
    model, _ = both_models(family)
    logits = model(**make_batch()).logits
    wide = logits.double().clone()
    assert (wide.shape, wide.dtype) == ((2, 24, VOCABULARY), torch.float64)
    assert not logits.recipe.is_computed and not wide.recipe.is_computed


def test_logits_are_those_of_the_pass_even_after_the_weights_change():
    model, plain = both_models()
    output = model(**make_batch())
    output.loss.backward()
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_near(output.logits, plain(**make_batch()).logits)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, incoming):
        return 2 * context.saved_tensors[0] * incoming


def changed_in_place(logits):
    earlier = logits * 3
    logits[..., 2] = 0
    return logits.div_(2) * 5 + earlier


def in_inference_mode(logits):
    with torch.inference_mode():
        seen = logits.detach()[0].float().sum()
    return logits * seen.item()


def under_autocast(logits):
    with torch.autocast("cpu", torch.bfloat16):
        return logits + 1


def through_a_file(logits):
    file = io.BytesIO()
    torch.save(logits.detach(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_every_reader_of_the_logits_gets_their_values_and_gradient(family):
    models = both_models(family)
    # The readers also take padding that sees no key, where eager attention's gradient is not that of its output.
    models[1].set_attn_implementation("heddle")
    for read in (
        *(Square.apply, changed_in_place, in_inference_mode, under_autocast, through_a_file),
        lambda logits: logits[:, :-1].log_softmax(-1),
        lambda logits: torch.from_numpy(logits.detach().numpy()),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: copy.deepcopy(logits.data),
    ):
        outputs = [model(**make_batch()) for model in models]
        values = [read(one.logits) for one in outputs]
        assert_near(*values)
        losses = [one.loss + value.square().mean() for one, value in zip(outputs, values, strict=True)]
        assert_near(*map(gradient, models, losses))
    with pytest.raises(RuntimeError, match="cannot be reshaped in place"):
        models[0](**make_batch()).logits.transpose_(0, 1)


def test_the_loss_takes_the_models_own_keywords():
    models, batch = both_models(), make_batch()
    for keywords in (
        {"num_items_in_batch": 100},
        {"shift_labels": batch["labels"].flip(1)},
        {"logits_to_keep": 5, "labels": batch["labels"][:, -5:]},
    ):
        ours, theirs = (model(**batch | keywords, return_dict=False) for model in models)
        assert len(ours) == len(theirs)
        assert_near(ours[0], theirs[0])
        assert_near(ours[1], theirs[1])
    loss = models[0](**batch | {"labels": torch.full((2, 24), -100)}).loss
    assert loss.isnan() and not gradient(models[0], loss).any()


def test_distributed_data_parallel_leaves_the_logits_uncomputed(tmp_path):
    model, plain = both_models()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        assert not model(**make_batch()).logits.recipe.is_computed
        assert_same_step((model, plain), make_batch())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 2e-2)])
def test_a_trainer_logs_the_same_losses_and_metrics(bf16, tolerance, device, tmp_path, monkeypatch):
    tokens = torch.randint(1, VOCABULARY, (8, 24))
    rows = [{"input_ids": one, "labels": one.where(torch.arange(24) > 2 * n, -100)} for n, one in enumerate(tokens)]
    settings = {"max_steps": 3, "learning_rate": 1e-2, "gradient_accumulation_steps": 2, "logging_steps": 1}
    settings |= {"per_device_train_batch_size": 2, "bf16": bf16, "use_cpu": device == "cpu", "save_strategy": "no"}
    monkeypatch.setattr(
        heddle.acceleration.logits.Recipe, "values", property(lambda _: pytest.fail("logits were read"))
    )

    def figures(model):
        trainer = hf.Trainer(
            model,
            hf.TrainingArguments(tmp_path, **settings, report_to=[], disable_tqdm=True),
            train_dataset=rows,
            compute_metrics=lambda result: {"spread": result.predictions.std()},
        )
        trainer.train()
        steps = [step[name] for step in trainer.state.log_history[:3] for name in ("loss", "grad_norm")]
        metrics = trainer.evaluate(rows)
        return [*steps, metrics["eval_loss"], metrics["eval_spread"]]

    ours, theirs = map(figures, both_models(device=device))
    assert ours == pytest.approx(theirs, rel=tolerance)
