"""Activation checkpointing, and the advice after an out-of-memory error."""

import pytest
import torch
from support.jobs import Stop, assert_same_bits, fit, loader, loss, mlp, residual_net, stop_at
from torch import nn

import thalweg as tw


def noisy_blocks():
    def block():
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.4), nn.Tanh())

    return nn.Sequential(block(), block(), nn.Linear(6, 3))


def recipe(patterns=(), **settings):
    return tw.Recipe(steps=6, lr=0.05, activation_checkpointing=patterns, **settings)


@pytest.mark.many_cases
@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"accumulate": 2, "clip": 0.1}])
@pytest.mark.parametrize(
    ("model", "patterns"), [(noisy_blocks, ["0", "1"]), (noisy_blocks, "*"), (residual_net, "*")]
)
def test_it_changes_no_bit_of_weights_statistics_or_dropout(model, patterns, settings):
    run = fit(model, recipe=recipe(patterns, **settings))
    assert_same_bits(run.model, fit(model, recipe=recipe(**settings), root="plain").model)


def test_a_language_model_with_a_cache_gets_the_same_bits():
    from transformers import LlamaConfig, LlamaForCausalLM

    def llama():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 9}
        return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.3))

    tokens = torch.randint(9, (4, 5))
    weights = []
    for patterns in ((), ["model.layers"]):
        engine = tw.Engine(llama, None, recipe(patterns))
        torch.manual_seed(1)
        for _ in range(2):
            engine.step({"input_ids": tokens, "labels": tokens})
        weights.append(engine.model)
    assert_same_bits(*weights)


def test_the_matching_layers_keep_only_their_inputs_and_run_twice():
    def saved_bytes_and_calls(patterns):
        model, sizes, calls = noisy_blocks(), [], []
        model[0][0].register_forward_hook(lambda *_: calls.append(1))
        engine = tw.Engine(model, loss, recipe(patterns))

        def pack(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            engine.step(next(iter(loader(400, 400))))
        assert "forward" not in vars(model[0])
        return sum(sizes), len(calls)

    (plain, once), (fewer, twice) = saved_bytes_and_calls(()), saved_bytes_and_calls(["0", "1"])
    assert (once, twice) == (1, 2)
    assert fewer < plain / 2


def test_a_stopped_run_resumes_with_it():
    with pytest.raises(Stop):
        fit(noisy_blocks, recipe=recipe(), checkpoint_every=2, hooks=[stop_at(3)])
    resumed = fit(noisy_blocks, recipe=recipe(["0"]))

    assert resumed.steps_trained == 4
    assert_same_bits(resumed.model, fit(noisy_blocks, recipe=recipe(), root="plain").model)


def test_a_pattern_that_matches_no_layer_is_refused():
    with pytest.raises(ValueError, match=r"'blocks\.\*' matches no layer"):
        fit(recipe=recipe(["blocks.*"]))


def limited(most):
    """A loss for which the allocator really refuses, above this many samples."""

    def limited_loss(model, batch):
        torch.empty(2**60 * (len(batch[0]) > most), dtype=torch.uint8)
        return loss(model, batch)

    return limited_loss


def advice(most, accumulate=1):
    with pytest.raises(RuntimeError, match="allocate") as caught:
        fit(mlp, limited(most), loader(48, 24), recipe(accumulate=accumulate))
    return " ".join(caught.value.__notes__)


@pytest.mark.slow
@pytest.mark.parametrize(("most", "accumulate", "size"), [(23, 1, 12), (7, 1, 6), (9, 2, 8)])
def test_the_advised_batches_fit_and_give_the_same_steps(most, accumulate, size):
    parts = 24 // size * accumulate
    assert f"batch_size={size} with Recipe(accumulate={parts})" in advice(most, accumulate)

    advised = fit(mlp, limited(most), loader(48, size), recipe(accumulate=parts))
    whole = fit(mlp, loss, loader(48, 24), recipe(accumulate=accumulate))
    torch.testing.assert_close(advised.model.state_dict(), whole.model.state_dict())


@pytest.mark.slow
def test_other_ways_are_advised_if_one_sample_does_not_fit():
    assert "accumulating cannot help. Use Recipe(activation_checkpointing=" in advice(0)


def test_a_loop_that_catches_the_error_goes_on_without_a_trace_of_the_search():
    def model_after(*sizes):
        engine = tw.Engine(noisy_blocks, limited(8), recipe())
        for size in sizes:
            torch.manual_seed(1)
            try:
                engine.step(next(iter(loader(size, size))))
            except RuntimeError:
                assert size == 24
        return engine.model

    assert_same_bits(model_after(8, 24, 8), model_after(8, 8))
