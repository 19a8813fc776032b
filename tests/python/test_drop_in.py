"""`attention` in the place of `scaled_dot_product_attention`, under Hugging Face's models."""

import pytest
import torch
import transformers as hf

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
MODELS = {
    "bert": (hf.AutoModelForMaskedLM, SIZES),
    "gpt2": (hf.AutoModelForCausalLM, {"n_embd": 64, "n_layer": 2, "n_head": 4}),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "decoder_start_token_id": 0},
    ),
    "llama": (hf.AutoModelForCausalLM, SIZES | {"num_key_value_heads": 2}),
}


def loss_and_gradients(model, batch, autocast):
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model(**batch).loss
    loss.backward()
    return loss.item(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_the_gradients_stay_the_same(heddle, device, monkeypatch, name, padded):
    kind, sizes = MODELS[name]
    try:
        model = kind.from_config(hf.AutoConfig.for_model(name, vocab_size=100, **sizes), attn_implementation="sdpa")
    except ValueError as error:
        pytest.skip(f"does not apply: this transformers has no SDPA for {name}: {error}")
    model.to(device).eval()
    tokens = torch.randint(100, (3, 150), device=device)
    real = torch.arange(150, device=device) < torch.tensor(
        [[150], [90], [20]] if padded else [[150]] * 3, device=device
    )
    batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.masked_fill(~real, -100)}
    exact_loss, exact = loss_and_gradients(model, batch, autocast=False)
    _, rounded = loss_and_gradients(model, batch, autocast=True)

    calls = []

    def ours(*args, **kwargs):
        calls.append(args)
        return heddle.attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    loss, gradients = loss_and_gradients(model, batch, autocast=False)
    assert len(calls) >= 2
    assert loss == pytest.approx(exact_loss, rel=1e-5)
    assert (gradients - exact).norm() <= 1e-5 * exact.norm()
    _, gradients = loss_and_gradients(model, batch, autocast=True)
    assert (gradients - exact).norm() <= 2 * (rounded - exact).norm()
