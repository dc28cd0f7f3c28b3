"""Small random models of the `transformers` library, accelerated, beside eager. It runs only when named."""

import copy

import pytest
import torch
import transformers
from torch_programs.beside import fallbacks, is_accelerated, plain

import hotloop as hl
from hotloop.torch import accelerate
from hotloop.torch.acceleration import take_over_if_unshared

VOCABULARY = 96
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**TOKENS, **ENCODER, "num_key_value_heads": 2}
BOTH = {
    **TOKENS,
    **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 2), ("attention_heads", 4)]},
    **{"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_start_token_id": 1},
}


def text():
    tokens, mask = torch.randint(3, VOCABULARY, (3, 9)), torch.ones(3, 9, dtype=torch.int64)
    mask[0, :2] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}


def precise_images():
    """For a deep stack of batch norms, which magnifies rounding errors."""
    return {**images(), "pixel_values": torch.randn(4, 3, 32, 32, dtype=torch.float64)}


def spectra():
    return {"input_features": torch.randn(2, 8, 24), "labels": torch.randint(3, VOCABULARY, (2, 6))}


def waves():
    mask = (torch.arange(400) < torch.tensor([[400], [320]])).long()
    return {"input_values": torch.randn(2, 400), "attention_mask": mask, "labels": torch.randint(3, VOCABULARY, (2, 4))}


WINDOWS = {"conv_dim": (8, 8), "conv_stride": (4, 3), "conv_kernel": (8, 4), "num_conv_pos_embedding_groups": 2}
MODELS = {
    "bert": ("MaskedLM", text, {**TOKENS, **ENCODER}),
    "gpt2": ("CausalLM", text, {**TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4}),
    "llama": ("CausalLM", text, DECODER),
    "qwen2": ("CausalLM", text, DECODER),
    "mixtral": ("CausalLM", text, {**DECODER, "num_local_experts": 4, "output_router_logits": True}),
    "t5": (
        "Seq2SeqLM",
        text,
        {**TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "vit": ("ImageClassification", images, {**ENCODER, "image_size": 32, "patch_size": 8}),
    "resnet": ("ImageClassification", images, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}),
    "whisper": (
        "SpeechSeq2Seq",
        spectra,
        {**BOTH, "num_mel_bins": 8, "max_source_positions": 12, "begin_suppress_tokens": [5]},
    ),
    "wav2vec2": ("CTC", waves, {**TOKENS, **ENCODER, **WINDOWS, "num_conv_pos_embeddings": 8, "mask_time_length": 2}),
    "bart": ("Seq2SeqLM", text, BOTH),
    "deberta-v2": ("MaskedLM", text, {**TOKENS, **ENCODER, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "gemma2": ("CausalLM", text, {**DECODER, "head_dim": 8, "sliding_window": 4}),
    "gpt_neox": ("CausalLM", text, {**TOKENS, **ENCODER}),
    "bloom": ("CausalLM", text, {**TOKENS, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mamba": ("CausalLM", text, {**TOKENS, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 2}),
    "swin": (
        "ImageClassification",
        images,
        {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
    ),
    "convnext": ("ImageClassification", images, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "mobilenet_v2": (
        "ImageClassification",
        precise_images,
        {"image_size": 32, "depth_multiplier": 0.25, "output_stride": 8},
    ),
}
GENERATING = [name for name, (task, _, _) in MODELS.items() if task in ("CausalLM", "Seq2SeqLM", "SpeechSeq2Seq")]
TRAINING_FALLBACKS = {"wav2vec2": 1}
"""The CTC loss."""
RANDOM_SETTINGS = ("dropout", "pdrop", "drop_path", "layerdrop")


def both_models(name, is_random=False):
    """An eager model, an accelerated copy and a batch."""
    task, batch, settings = MODELS[name]
    configuration = transformers.AutoConfig.for_model(name, **settings)
    for key, value in configuration.to_dict().items():
        if isinstance(value, float) and any(part in key for part in RANDOM_SETTINGS) and not is_random:
            setattr(configuration, key, 0.0)
    torch.manual_seed(0)
    eager = getattr(transformers, f"AutoModelFor{task}").from_config(configuration)
    eager = eager.double() if batch is precise_images else eager
    return eager, accelerate(copy.deepcopy(eager)), batch()


def step(model, batch):
    transformers.set_seed(0)
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    return output.loss, output.logits, {name: p.grad for name, p in model.named_parameters()}, list(model.buffers())


@pytest.mark.parametrize("mode", ["eager", "compile"])
@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients(name, mode):
    eager, fast, batch = both_models(name)
    expected = plain(step(eager, batch))
    with hl.mode(mode):
        torch.testing.assert_close(plain(step(fast, batch)), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_training_with_dropout_stays_on_hotloop(name):
    _, fast, batch = both_models(name, is_random=True)
    with fallbacks(TRAINING_FALLBACKS.get(name, 0)):
        loss = step(fast, batch)[0]
    assert loss.isfinite()


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", GENERATING)
def test_generated_tokens(name, beams):
    eager, fast, batch = both_models(name)
    del batch["labels"]
    # With its loss for balancing experts, Mixtral cannot generate on plain PyTorch either.
    eager.config.output_router_logits = fast.config.output_router_logits = False
    settings = {"max_new_tokens": 8, "num_beams": beams, "do_sample": False, "repetition_penalty": 1.3}
    expected = eager.eval().generate(**batch, **settings)
    with fallbacks(0):
        tokens = fast.eval().generate(**batch, **settings)
    assert tokens.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["gpt2", "resnet", "wav2vec2"])
def test_a_saved_model_opens_plain_and_can_be_taken_over_whole(name, tmp_path):
    """They have tied weights, buffers and a parametrization."""
    eager, fast, batch = both_models(name)
    for model in (eager, fast):
        step(model, batch)
        torch.optim.SGD(model.parameters(), 1e-3).step()
    fast.save_pretrained(tmp_path)
    loaded = type(eager).from_pretrained(tmp_path)
    tensors = [*loaded.parameters(), *loaded.buffers()]
    assert not any(map(is_accelerated, tensors))
    torch.testing.assert_close(loaded.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)
    assert all(map(take_over_if_unshared, tensors))


def test_trainer(tmp_path):
    eager, fast, _ = both_models("gpt2")
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(3, VOCABULARY, (24, 9))]

    def train(model, folder):
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder), train_dataset=rows)
        loss = trainer.train().training_loss
        saved = transformers.AutoModelForCausalLM.from_pretrained(next(folder.glob("checkpoint-*")))
        return loss, trainer.evaluate(rows)["eval_loss"], trainer.predict(rows).predictions, saved.state_dict()

    expected = train(eager, tmp_path / "eager")
    torch.testing.assert_close(train(fast, tmp_path / "fast"), expected, rtol=1e-3, atol=1e-4)
