import math
import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from support.jobs import assert_same_bits, loader, loss, mlp, noisy_net, samples
from torch import nn

import thalweg as tw


@pytest.mark.parametrize("data", [loader(21), list(loader(21)), loader(21, shuffle=True)])
def test_each_sample_counts_once(data):
    model = mlp()
    whole = {name: value.item() for name, value in loss(model, samples(21)).items()}
    assert tw.evaluate(model, loss, data) == pytest.approx(whole)


def test_means_follow_the_losss_own_weight():
    batches = [
        {"loss": 1.0, "weight": 1},
        {"loss": 3.0, "weight": 9, "rare": 7.0},
        {"loss": math.nan, "weight": 0},
    ]
    means = tw.evaluate(nn.Identity(), lambda model, batch: batch, batches)
    assert means == pytest.approx({"loss": 2.8, "rare": 7.0})


def test_the_model_and_the_streams_are_left_alone():
    model = noisy_net()
    model[3].eval()
    weights, stream = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    assert tw.evaluate(model, loss, loader(shuffle=True)) == tw.evaluate(
        model, loss, loader(shuffle=True)
    )
    assert (model.training, model[1].training, model[3].training) == (True, True, False)
    assert_same_bits(model, weights)
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize(
    "data",
    [loader(21, drop_last=True), tw.data.replace_sampler(loader(40, drop_last=True), range(21))],
    ids=["loader", "batch sampler"],
)
def test_dropped_samples_are_reported(data):
    with pytest.warns(UserWarning, match="leaves 5 of 21 samples out"):
        tw.evaluate(mlp(), loss, data)


@pytest.mark.parametrize("measure", [tw.evaluate, tw.predict])
def test_persistent_workers_end_with_the_call_even_while_its_error_is_held(measure):
    before, data = (
        {*multiprocessing.active_children()},
        loader(num_workers=1, persistent_workers=True),
    )
    arguments = (loss, data) if measure is tw.evaluate else (data,)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as held:
        measure(nn.Linear(1, 1), *arguments)
    assert held.traceback
    assert {*multiprocessing.active_children()} <= before


def test_a_loss_by_name_leaves_ignored_labels_out_of_its_mean():
    model, (x, y) = mlp(), samples()
    y[:7] = -100
    means = tw.evaluate(
        model, "Softmax_Cross_Entropy", list(zip(x.split(8), y.split(8), strict=True))
    )
    assert means["loss"] == pytest.approx(F.cross_entropy(model(x), y).item())


class Forward(nn.Module):
    def forward(self, x, scale=1.0):
        return {"loss": x.mean() * scale, "logits": x}


class Tested(Forward):
    __test__ = False

    def test_step(self, x):
        return 20.0


class Validated(Tested):
    def validate_step(self, x):
        return 30.0


@pytest.mark.parametrize(
    ("model", "validate", "test"), [(Forward, 2, 2), (Tested, 20, 20), (Validated, 30, 20)]
)
def test_without_a_loss_the_model_is_asked(model, validate, test):
    data = [{"x": torch.ones(3), "scale": 2.0, "unused": 0}]
    assert tw.evaluate(model(), None, data) == {"loss": validate}
    assert tw.evaluate(model(), None, data, mode="test") == {"loss": test}


def test_a_hugging_face_model_is_weighted_by_the_labels_that_it_scores():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=11, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = GPT2LMHeadModel(config).eval(), torch.randint(11, (2, 10))
    labels = tokens.clone()
    labels[0, 2:] = -100
    rows = [{"input_ids": tokens[[row]], "labels": labels[[row]]} for row in range(2)]
    whole = model(input_ids=tokens, labels=labels).loss.item()
    assert tw.evaluate(model, None, rows)["loss"] == pytest.approx(whole)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((mlp, loss, loader()), TypeError, "must be an nn.Module"),
        ((mlp(), loss, []), ValueError, "empty list"),
        ((mlp(), loss, samples()), TypeError, r"\[\(x, y\)\]"),
        ((Forward(), None, [{"y": torch.ones(1)}]), ValueError, r"forward needs 'x'.*\['y'\]"),
        ((mlp(), "l2_loss", [(torch.ones(2, 6), torch.ones(3))]), ValueError, "shape"),
        ((mlp(), lambda m, b: {"loss": 1, "weight": -1}, [0]), ValueError, "must be >= 0, got -1"),
        ((mlp(), lambda m, b: 1, [object()]), ValueError, "how many samples"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        tw.evaluate(*arguments)


def test_an_unknown_mode_gets_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'validate'"):
        tw.evaluate(mlp(), loss, loader(), mode="valid")


def test_a_list_of_batches_survives_a_model_that_works_in_place():
    data = [torch.ones(2)]
    assert [tw.evaluate(mlp(), lambda m, x: x.mul_(2).mean(), data) for _ in "12"] == [
        {"loss": 2}
    ] * 2


def test_a_metric_that_is_made_for_each_batch_is_refused():
    import torchmetrics as tm

    def scored(model, batch):
        (seen := tm.SumMetric()).update(1.0)
        return {"loss": 0.0, "seen": seen}

    with pytest.raises(ValueError, match="makes its metric 'seen' anew"):
        tw.evaluate(mlp(), scored, loader(4, 2))


class Predicting(nn.Module):
    def predict_step(self, tokens, name):
        return {"tokens": tokens, "name": list(name), "both": (tokens[:, 0], None)}


def test_predict_joins_each_part_and_lists_samples_of_ragged_batches():
    batches = [
        {"tokens": torch.ones(2, 3), "name": ["a", "b"], "label": 0},
        {"tokens": torch.zeros(1, 5), "name": ["c"], "label": 0},
    ]
    result = tw.predict(Predicting(), batches)
    assert [row.tolist() for row in result["tokens"]] == [[1] * 3, [1] * 3, [0] * 5]
    assert result["name"] == ["a", "b", "c"]
    assert (result["both"][0].tolist(), result["both"][1]) == ([1, 1, 0], None)


def test_predict_gives_a_pair_whole_to_a_model_that_takes_it_and_leaves_no_trace():
    class Pairwise(nn.Module):
        def forward(self, batch):
            return F.dropout(batch[0] + batch[1], training=self.training)

    model, batches = Pairwise(), [(torch.ones(2), torch.ones(2))]
    assert tw.predict(model, batches).tolist() == [2, 2]
    assert tw.predict(model, batches, forward=lambda model, batch: -batch[1]).tolist() == [-1, -1]
    assert model.training
