"""Unequal batches must give the loss and the gradient of one large batch."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.ranks import on_ranks, rank
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import thalweg as tw

LENGTHS = (9, 2, 7, 3, 3, 8)
PARTS = (slice(0, 1), slice(1, 4), slice(4, 6))
ASKS = 'have the loss return .*"weight"'


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_as_one_batch(model, loss, collate, samples, by_hand=None):
    whole = (by_hand or loss)(reference := copy.deepcopy(model.eval()), collate(samples))
    whole.backward()
    batches = [collate(samples[part]) for part in PARTS]
    assert tw.evaluate(model, loss, batches)["loss"] == pytest.approx(whole.item(), rel=1e-5)
    recipe = tw.Recipe(steps=1, accumulate=3, optimizer="sgd")
    assert tw.Engine(model, loss, recipe).step(*batches).loss == pytest.approx(whole.item(), 1e-5)
    torch.testing.assert_close(gradient(model), gradient(reference), rtol=1e-3, atol=1e-5)


def images():
    return [(torch.randn(3, 2 + n, 4) * n, {"boxes": torch.randn(n, 4)}) for n in LENGTHS]


def zipped(samples):
    return tuple(zip(*samples, strict=True))


def error(model, image, target):
    return (model(image).mean((0, 1)) - target["boxes"]).square()


def running_total(model, batch):
    total = torch.zeros(())
    for sample in zip(*batch, strict=True):
        total += error(model, *sample).mean()
    return total / len(batch[0])


def by_boxes(model, batch):
    first, *rest = (error(model, *s).sum() / len(s[1]["boxes"]) for s in zip(*batch, strict=True))
    return sum(rest, first) / len(batch[0])


@pytest.mark.parametrize(
    ("collate", "loss"),
    [
        (zipped, lambda m, b: torch.stack([m(image).square().mean() for image in b[0]]).mean()),
        (zipped, lambda m, b: sum(m(image).square().mean() for image in b[0]) / len(b[0])),
        (zipped, lambda m, b: sum(m(image).norm() for image in b[0]) / len(b[0])),
        (zipped, running_total),
        (zipped, by_boxes),
        (zipped, lambda m, b: torch.cat([error(m, *s) for s in zip(*b, strict=True)]).mean()),
        (list, lambda m, b: sum(error(m, *sample).mean() for sample in b) / len(b)),
        (
            lambda samples: [{"image": image, **target} for image, target in samples],
            lambda m, b: torch.stack([error(m, s["image"], s).mean() for s in b]).mean(),
        ),
        (
            lambda samples: ([x for x, _ in samples], [x * 2 for x, _ in samples]),
            lambda m, b: sum(map(F.mse_loss, map(m, b[0]), b[1])) / len(b[0]),
        ),
        (
            lambda s: {"x": [x for x, _ in s], "y": torch.stack([t["boxes"][0] for _, t in s])},
            lambda m, b: F.mse_loss(torch.stack([m(x).mean((0, 1)) for x in b["x"]]), b["y"]),
        ),
    ],
)
def test_lists_of_images(collate, loss):
    assert_as_one_batch(nn.Linear(4, 4), loss, collate, images())


@pytest.mark.parametrize(
    ("arrange", "loss"),
    [
        (lambda x: ([x, 2 * x], -x), lambda m, b: sum(F.mse_loss(m(v), b[1]) for v in b[0]) / 2),
        (lambda x: [[x, 2 * x]], lambda m, b: torch.stack([m(v)[:, 0] for v in b[0]]).mean()),
    ],
)
def test_a_list_of_views_is_no_list_of_samples(arrange, loss):
    samples = list(torch.randn(6, 4))
    assert_as_one_batch(nn.Linear(4, 4), loss, lambda rows: arrange(torch.stack(rows)), samples)


def sequences():
    return [(torch.randn(n, 4), torch.randint(3, (n,))) for n in LENGTHS]


def packed(samples):
    inputs, tags = (pack_sequence(part, enforce_sorted=False) for part in zipped(samples))
    return inputs, tags, torch.stack([y[0] for _, y in samples])


def masked_mean(model, batch):
    losses = F.cross_entropy(model(batch[0])[0].data, batch[1].data, reduction="none")
    mask = (batch[1].data > 0).float()
    return (losses * mask).sum() / mask.sum()


def tagging(*arguments, **options):
    criterion = nn.CrossEntropyLoss(*arguments, **options)
    return lambda model, batch: criterion(model(batch[0])[0].data, batch[1].data)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, b: F.cross_entropy(m(b[0])[1][0], b[2]),
        lambda m, b: F.cross_entropy(m(b[0])[1][0], F.one_hot(b[2], 3).float()),
        tagging(),
        tagging(ignore_index=1),
        tagging(torch.tensor([0.1, 1.0, 7.0]), ignore_index=2),
        masked_mean,
        lambda m, b: tagging(reduction="sum")(m, b) / len(b[2]),
        lambda m, b: 0.5 * tagging()(m, b) + 0.1 * sum(p.square().sum() for p in m.parameters()),
        lambda m, b: (tagging()(m, b) + m(b[0])[0].data.square().mean()) / 2,
        lambda m, b: m(b[0])[0].data.square().sum() / 2 / len(b[1].data),
        lambda m, b: m(b[0])[0].data.square().mean(0).mean(),
        lambda m, b: F.kl_div(m(b[0])[1][0], F.one_hot(b[2], 3).float(), reduction="batchmean"),
    ],
)
def test_packed_sequences(loss):
    assert_as_one_batch(nn.GRU(4, 3), loss, packed, sequences())


def joined(samples):
    x, y = map(torch.cat, zipped(samples))
    owner = torch.cat([torch.full_like(y, index) for index, (_, y) in enumerate(samples)])
    return x, torch.arange(len(x)).expand(2, -1), owner, y


def of_graphs(model, batch):
    x, _, owner, _ = batch
    return torch.zeros(int(owner[-1]) + 1, 3).index_add(0, owner, model(x)).square().mean()


@pytest.mark.parametrize("loss", [of_graphs, lambda m, b: F.cross_entropy(m(b[0]), b[3])])
def test_graphs_as_plain_tensors(loss):
    assert_as_one_batch(nn.Linear(4, 3), loss, joined, sequences())


@pytest.mark.parametrize("level", ["graph", "node", "edge"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_graphs_of_pytorch_geometric(level):
    geometric = pytest.importorskip("torch_geometric")

    def loss(model, batch):
        batch.x = model(batch.x.mul_(2), batch.edge_index)  # which must not reach our batches
        if level == "graph":
            return geometric.nn.global_mean_pool(batch.x, batch.batch).square().mean()
        if level == "node":
            return F.nll_loss(batch.x.log_softmax(1)[batch.y > 0], batch.y[batch.y > 0])
        return -F.logsigmoid(batch.x[batch.edge_index].prod(0).sum(1)).mean()

    graphs = [
        geometric.data.Data(x, torch.randint(len(x), (2, len(x) ** 2)), y=y) for x, y in sequences()
    ]
    collate = geometric.data.Batch.from_data_list
    assert_as_one_batch(geometric.nn.GCNConv(4, 3), loss, collate, graphs)


def transformer(name, **options):
    import transformers

    kind = getattr(transformers, name)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 11}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind(kind.config_class(**sizes, **tokens, **options))


def speech_model(reduction):
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
    positions = {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 2}
    options = convolutions | positions | {"intermediate_size": 8}
    return transformer("Wav2Vec2ForCTC", ctc_loss_reduction=reduction, **options)


def texts(name="input_ids", inputs=None):
    labels = pad_sequence([torch.randint(3, 11, (n,)) for n in LENGTHS], True, -100)
    inputs = labels.clamp(min=3) if inputs is None else inputs
    return [{name: x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


def own_loss(model, batch):
    return model(**batch).loss


collated = torch.utils.data.default_collate


@pytest.mark.parametrize("loss", [None, lambda m, b: m(**b), own_loss], ids=["none", "all", "loss"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GPT2LMHeadModel", {}),
        ("BartForCausalLM", {"decoder_layers": 1, "decoder_attention_heads": 2}),
        ("XLNetLMHeadModel", {"d_head": 4, "d_inner": 8}),
        ("BertForMaskedLM", {"intermediate_size": 8}),
        ("T5ForConditionalGeneration", {"d_ff": 8, "decoder_start_token_id": 0}),
    ],
)
def test_hugging_face_language_models(name, options, loss):
    assert_as_one_batch(transformer(name, **options), loss, collated, texts(), own_loss)


def test_a_hugging_face_model_within_another_on_batches_of_tuples():
    def loss(model, batch):
        return model[0](batch[0], labels=batch[1])[0]

    model, pairs = transformer("GPT2LMHeadModel"), [tuple(text.values()) for text in texts()]
    assert_as_one_batch(nn.ModuleList([model]), loss, collated, pairs)


def test_a_hugging_face_model_that_the_user_has_compiled():
    model = transformer("BartForCausalLM", decoder_layers=1, decoder_attention_heads=2).eval()
    samples, compiled = texts(), torch.compile(model, backend="eager")
    found = tw.evaluate(compiled, None, [collated(samples[:3]), collated(samples[3:])])
    assert found["loss"] == pytest.approx(own_loss(model, collated(samples)).item())


def test_ctc_is_a_mean_over_utterances():
    speech = texts("input_values", torch.randn(6, 60))
    assert_as_one_batch(speech_model("mean"), None, collated, speech, own_loss)


def test_a_sum_is_named():
    with pytest.warns(UserWarning, match="is a sum.*ctc_loss_reduction"):
        tw.evaluate(speech_model("sum"), None, [collated(texts("input_values", torch.ones(6, 60)))])


def test_labels_are_counted_if_a_kernel_hides_the_mean():
    def hide(module, arguments, output):
        return {"loss": output.loss.exp().log()}

    model, batches = transformer("GPT2LMHeadModel").eval(), [collated(texts()[p]) for p in PARTS]
    seen = tw.evaluate(model, None, batches)
    model.register_forward_hook(hide)
    with pytest.warns(UserWarning, match="counts by its labels"):
        assert tw.evaluate(model, None, batches) == pytest.approx(seen)


def test_ranks_with_unequal_batches():
    model = transformer("BartForCausalLM", decoder_layers=1, decoder_attention_heads=2).eval()
    samples = texts()
    batches = [collated(samples[:2]), collated(samples[2:])]

    def step():
        engine = tw.Engine(model, own_loss, tw.Recipe(steps=1), distributed=True)
        return engine.step(batches[rank()]).loss, gradient(model)

    results = on_ranks(2, step)
    (whole := own_loss(model, collated(samples))).backward()
    for loss, found in results:
        assert loss == pytest.approx(whole.item())
        torch.testing.assert_close(found, gradient(model))


@pytest.mark.parametrize(
    ("collate", "loss", "doubt"),
    [
        (packed, lambda m, b: m(b[0].data).square().mean().sqrt(), "Cannot see"),
        (joined, lambda m, b: of_graphs(m, b) + F.cross_entropy(m(b[0]), b[3]), "different items"),
        (packed, lambda m, b: torch.stack([m(b[0].data).mean()] * 5).mean(), "average of other"),
        (
            lambda s: (pad_sequence([x for x, _ in s]), torch.ones(len(s))),
            lambda m, b: m(b[0]).mean(),
            r"first dimension, as in \[\(9, 1, 4\), \(1,\)\]",
        ),
        (lambda s: [x[:2] for x, _ in s], lambda m, b: m(torch.cat(b)).mean(), "different lengths"),
    ],
)
def test_a_weight_that_cannot_be_known_is_asked_for_once_and_only_if_it_matters(
    collate, loss, doubt
):
    model, batches = nn.Linear(4, 3), [collate(sequences()[part]) for part in PARTS]
    with warnings.catch_warnings(record=True, action="always") as caught:
        tw.evaluate(model, lambda m, b: {"loss": loss(m, b), "weight": 1}, batches)
        engine = tw.Engine(model, loss, tw.Recipe(steps=3))
        for batch in batches:
            engine.step(batch)
    assert not caught
    with pytest.warns(UserWarning, match=f"{doubt}.*{ASKS}") as caught:
        tw.evaluate(model, loss, batches)
    assert len(caught) == 1


def test_a_batch_without_a_scored_label_adds_nothing():
    model, loss, batches = nn.GRU(4, 3), tagging(), [packed(sequences()) for _ in range(2)]
    batches[0][1].data.fill_(-100)
    assert tw.evaluate(model, loss, batches)["loss"] == loss(model, batches[1]).item()


def test_a_divisor_that_overflows_makes_a_skipped_step():
    def loss(model, batch):
        outputs = model(batch[0].data) * torch.nan
        return outputs.sum() / outputs.abs().sum()

    engine = tw.Engine(nn.Linear(4, 3), loss, tw.Recipe(steps=1, accumulate=2))
    assert engine.step(packed(sequences()), packed(sequences())).skipped


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_transformer_keeps_its_fused_kernels():
    def loss(model, batch):
        x = pad_sequence(list(batch[0]), batch_first=True)
        return model(x, src_key_padding_mask=x[..., 0] == 0)[..., 0].mean()

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    batch = zipped(sequences())
    with torch.no_grad():  # these kernels put zeros in the padding's place
        assert tw.evaluate(model, loss, [batch])["loss"] == loss(model, batch).item()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_landscape_is_traced_and_weighted_alike():
    model, samples = nn.Linear(4, 3), sequences()

    def loss(model, batch):
        return F.cross_entropy(model(batch[0].data), batch[1].data, ignore_index=1)

    batches = [packed(samples[part]) for part in PARTS]
    plane = tw.landscape(model, loss, batches, size=5, progress=False)
    assert plane.centre_loss == pytest.approx(loss(model, packed(samples)).item())
    assert "recorded calls" in plane.fast_paths
    assert plane.samples == len(samples)
