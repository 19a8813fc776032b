"""The example models against `transformers`, on real weights, in float32."""

import torch
import transformers as hf

from tiny_tokenizers import downloaded

TEXTS = ["A heddle picks which threads of the warp cross the weft, and so decides the pattern.", "Short one."]


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def test_gpt2_has_the_logits_and_gradients_of_transformers(probe):
    folder = downloaded("distilbert/distilgpt2")
    tokens = hf.AutoTokenizer.from_pretrained(folder)(TEXTS[0] * 2, return_tensors="pt").input_ids
    model = hf.GPT2LMHeadModel.from_pretrained(folder, attn_implementation="eager").eval()
    expected = model(tokens, labels=tokens)
    expected.loss.backward()
    ours = probe("language_model", folder, tokens=tokens, targets=torch.cat([tokens[:, 1:], -tokens[:, :1]], 1))
    assert relative_error(ours["logits"], expected.logits) < 1e-4
    assert relative_error(ours["loss"], expected.loss) < 1e-4
    for name, parameter in model.named_parameters():
        assert relative_error(ours[name], parameter.grad) < 1e-4, name


def test_bert_has_the_hidden_states_of_transformers_on_a_padded_batch(probe):
    folder = downloaded("sentence-transformers/all-MiniLM-L6-v2")
    batch = hf.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    expected = hf.BertModel.from_pretrained(folder, attn_implementation="eager").eval()(**batch).last_hidden_state
    ours = probe("classifier", folder, tokens=batch.input_ids, mask=batch.attention_mask)
    assert not batch.attention_mask.all()
    assert (ours["hidden_states"] - expected).abs().max() < 1e-4
