"""Runs with the real peft and transformers, from training to `save_pretrained`."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.jobs import Stop, assert_same_bits, fit, stop_at
from torch.utils.data import DataLoader

import thalweg as tw
from thalweg.runs.maintenance import size_of

TOKENS = torch.randint(500, (16, 8), generator=torch.Generator().manual_seed(0))


def save_base():
    config = transformers.LlamaConfig(
        vocab_size=500,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained("base")


def lora():
    return peft.get_peft_model(
        plain(), peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM")
    )


def plain():
    return transformers.AutoModelForCausalLM.from_pretrained("base")


def train(model=lora, **options):
    def loss(model, tokens):
        return model(input_ids=tokens, labels=tokens).loss

    return fit(model, loss, DataLoader(TOKENS, 4), tw.Recipe(steps=40, lr=0.01), **options)


def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def test_a_lora_run_is_small_resumes_and_goes_to_save_pretrained():
    save_base()
    with pytest.raises(Stop):
        train(checkpoint_every=10, hooks=[stop_at(25)])
    run = train(checkpoint_every=10)
    assert (run.steps_trained, len(run.snapshots)) == (20, 40)
    assert_same_bits(run.model, train(root="whole").model)
    adapter = sum(p.nbytes for p in run.model.parameters() if p.requires_grad)
    assert size_of(run.path) < 1.2 * size_of(run.path / "model.safetensors") + 100 * adapter

    load, expected = transformers.AutoModelForCausalLM.from_pretrained, logits(run.model)
    assert not torch.allclose(logits(load("base")), expected, atol=1e-2)
    model = tw.Run.open(run.path, model=lora).model
    model.save_pretrained("adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load("base"), "adapter")), expected)
    model.merge_and_unload().save_pretrained("merged")
    torch.testing.assert_close(logits(load("merged")), expected, rtol=0, atol=1e-5)


def test_a_plain_model_with_tied_embeddings_goes_to_save_pretrained():
    save_base()
    run = train(plain, snapshots=3)
    tied = {"model.embed_tokens.weight", "lm_head.weight"}
    assert tied <= load_file(run.path / "model.safetensors").keys()
    for path in (*run.snapshots.values(), *run.path.glob("checkpoints/*/model.safetensors")):
        assert len(tied & load_file(path).keys()) == 1

    tw.Run.open(run.path, model=plain).model.save_pretrained("tuned")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(logits(loaded), logits(run.model))
    assert not torch.allclose(logits(plain()), logits(loaded), atol=1e-2)
