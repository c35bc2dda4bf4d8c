"""Which parameters Muon gets. training/test_real_jobs.py compares its steps with torch's."""

import pytest
import torch
from support.jobs import assert_same_bits, fit, loader, loss, mlp
from torch import nn

import thalweg as tw


def given_to_muon(model, **settings):
    recipe = tw.Recipe(steps=1, **{"optimizer": "muon"} | settings)
    optimizers = tw.Engine(model, loss, recipe).optimizers
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    chosen = {p for group in groups if group.get("muon") for p in group["params"]}
    return [name for name, parameter in model.named_parameters() if parameter in chosen]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9))  # not the last to be made
        self.tokens, self.pos_embed = nn.Embedding(9, 4), nn.Parameter(torch.zeros(5, 4))
        self.stem, self.norm = nn.Conv1d(4, 4, 3), nn.LayerNorm((5, 4))
        self.attention = nn.MultiheadAttention(4, 2)


@pytest.mark.parametrize("optimizer", ["muon", torch.optim.Muon])
def test_it_gets_the_hidden_matrices_alone(optimizer, capsys):
    hidden = ["head.0.weight", "attention.in_proj_weight", "attention.out_proj.weight"]
    assert given_to_muon(Transformer(), optimizer=optimizer) == hidden
    assert "taking 'head.1' for the output layer" in capsys.readouterr().err


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_model_keeps_its_embeddings_and_its_head_from_it(is_tied):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 1, "vocab_size": 9}
    model = GPT2LMHeadModel(GPT2Config(**sizes, tie_word_embeddings=is_tied))
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert given_to_muon(model) == [f"transformer.h.0.{layer}.weight" for layer in layers]


def test_a_group_overrules_the_choice():
    groups = [tw.Group("0.*", optimizer="adamw"), tw.Group("2.*", optimizer="muon")]
    assert given_to_muon(mlp()) == ["0.weight"]
    assert given_to_muon(mlp(), groups=groups) == ["2.weight"]


def test_torchs_class_takes_a_model_of_matrices_whole_as_in_a_plain_loop():
    def matrices():
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))

    run = fit(matrices, train=loader(), recipe=tw.Recipe(epochs=1, optimizer=torch.optim.Muon))
    torch.manual_seed(0)
    model = matrices()
    optimizer = torch.optim.Muon(model.parameters(), 1e-3)
    for batch in loader():
        optimizer.zero_grad()
        loss(model, batch)["loss"].backward()
        optimizer.step()
    assert_same_bits(run.model, model)
