"""Models made of torch.nn's layers, its reparametrizations and its quantization."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from architectures.architecture import CLASSES, Architecture, labelled

WORDS = 20
ROWS, IMAGES = labelled(6), labelled(3, 8, 8)


def mlp():
    return nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16), nn.PReLU(), nn.Dropout(0.2), nn.Linear(16, CLASSES)
    )


def convnet(wrap=lambda layer: layer):
    return nn.Sequential(
        *(wrap(nn.Conv2d(3, 8, 3, padding=1)), nn.LeakyReLU(0.2, inplace=True)),
        *(wrap(nn.Conv2d(8, 8, 4, stride=2)), nn.LeakyReLU(0.2), nn.Dropout2d(0.1)),
        *(nn.Flatten(), wrap(nn.Linear(72, CLASSES))),
    )


def channels_last():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True, track_running_stats=True)),
        *(nn.RReLU(), nn.Conv2d(8, 8, 3, groups=4), nn.BatchNorm2d(8, momentum=None), nn.SiLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, CLASSES)),
    ).to(memory_format=torch.channels_last)


def flipped(samples):
    images, labels = default_collate(samples)
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images, images.flip(-1)), labels


def lazy():
    return nn.Sequential(
        nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.ReLU(), nn.Flatten(), nn.LazyLinear(CLASSES)
    )


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", amount=0.4)


def orthogonal():
    first = parametrizations.orthogonal(nn.Linear(6, 12))
    return nn.Sequential(first, nn.Tanh(), nn.Linear(12, CLASSES))


def quantization_aware():
    from torch.ao import quantization

    model = nn.Sequential(
        *(quantization.QuantStub(), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(144, CLASSES), quantization.DeQuantStub()),
    )
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2", "3"]]))


def quantization_aware_graph():
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    mapping = get_default_qat_qconfig_mapping("qnnpack")
    return quantize_fx.prepare_qat_fx(convnet(), mapping, (torch.zeros(1, 3, 8, 8),))


class PackedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, num_layers=2, dropout=0.2, bidirectional=True)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, sequences):
        _, (hidden, _) = self.lstm(sequences)
        return self.head(hidden[-1] + hidden[-2])


def sequence(index):
    return torch.randn(2 + index % 5, 6), index % CLASSES


def packed(samples):
    sequences, labels = zip(*samples, strict=True)
    return rnn.pack_sequence(sequences, enforce_sorted=False), torch.tensor(labels)


class StatefulGRU(nn.Module):
    """A language model with tied weights, which carries its hidden state from batch to batch."""

    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(WORDS, 8), nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, WORDS)
        self.head.weight = self.embedding.weight
        self.hidden = torch.zeros(1, 4, 8)

    def forward(self, words):
        start = self.hidden[:, : len(words)] if self.training else None
        outputs, hidden = self.gru(self.embedding(words), start)
        if self.training:
            self.hidden = F.pad(hidden.detach(), (0, 0, 0, 4 - len(words)))
        return self.head(outputs).transpose(1, 2)


def next_words(index):
    words = torch.randint(WORDS, (7,))
    return words[:-1], words[1:]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 8, padding_idx=0), nn.Linear(8, WORDS)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)

    def forward(self, source, target):
        outputs = self.transformer(
            *(self.embedding(source), self.embedding(target)),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.shape[1]),
            src_key_padding_mask=source == 0,
            memory_key_padding_mask=source == 0,
        )
        return self.head(outputs).transpose(1, 2)


def sentence_pair(index):
    lengths = 3 + index % 4, 2 + index % 5
    return [F.pad(torch.randint(1, WORDS, (length,)), (0, 6 - length)) for length in lengths]


def words_to_predict(batch):
    return batch[1][:, 1:].count_nonzero()


def translation_loss(model, batch):
    source, target = batch
    loss = F.cross_entropy(model(source, target[:, :-1]), target[:, 1:], ignore_index=0)
    return {"loss": loss, "weight": words_to_predict(batch)}


class BagOfWords(nn.Module):
    """Its lookups renormalise rows in place, and a rare cluster may get no gradient."""

    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(WORDS, 16, max_norm=3.0)
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(16, WORDS, [14, 18], div_value=2.0)

    def forward(self, words, target):
        return self.softmax(self.bag(words), target).loss


def context_and_word(index):
    return torch.randint(WORDS, (3,)), index * 7 % WORDS


class VariationalAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 4, 4, 2, 1), nn.GroupNorm(2, 4), nn.ELU())
        self.moments, self.decoder = nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(2, 3, 4, 2, 1)

    def forward(self, images):
        mean, log_std = self.moments(self.encoder(images)).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, log_std.exp())
        divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
        return F.mse_loss(self.decoder(posterior.rsample()), images) + divergence.mean()


class Checkpointed(nn.Sequential):
    """Runs its BatchNorm and its dropout again in the backward pass."""

    def __init__(self):
        super().__init__(nn.Linear(6, 6), mlp())

    def forward(self, rows):
        return checkpoint(self[1], self[0](rows), use_reentrant=False)


def own_loss(model, batch):
    return model(*batch)


ARCHITECTURES = {
    "mlp": Architecture(mlp, ROWS, quick=True),
    "channels_last": Architecture(
        channels_last, IMAGES, loader=partial(DataLoader, collate_fn=flipped)
    ),
    "lazy": Architecture(lazy, IMAGES),
    "spectral_norm": Architecture(
        partial(convnet, parametrizations.spectral_norm), IMAGES, quick=True
    ),
    "spectral_norm_hook": Architecture(partial(convnet, nn.utils.spectral_norm), IMAGES),
    "weight_norm": Architecture(partial(convnet, parametrizations.weight_norm), IMAGES),
    "weight_norm_hook": Architecture(partial(convnet, nn.utils.weight_norm), IMAGES, quick=True),
    "pruned": Architecture(partial(convnet, pruned), IMAGES),
    "orthogonal": Architecture(orthogonal, ROWS),
    "qat": Architecture(quantization_aware, IMAGES),
    "qat_fx": Architecture(quantization_aware_graph, IMAGES),
    "packed_lstm": Architecture(
        PackedLSTM, sequence, loader=partial(DataLoader, collate_fn=packed)
    ),
    "stateful_gru": Architecture(StatefulGRU, next_words),
    "transformer": Architecture(
        Translator, sentence_pair, translation_loss, items=words_to_predict
    ),
    "bag_of_words": Architecture(BagOfWords, context_and_word, own_loss),
    "vae": Architecture(VariationalAutoencoder, lambda index: [torch.randn(3, 8, 8)], own_loss),
    "checkpointed": Architecture(Checkpointed, ROWS),
}
