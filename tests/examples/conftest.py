import numpy as np
import pytest
import torch
from support.examples import EXAMPLES, PARAGRAPHS, WORDS
from support.idx import write_split


@pytest.fixture(autouse=True)
def _examples_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """IDX files of ten noisy patterns, which any of the networks can learn."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    patterns = rng.integers(0, 128, (10, 7, 7)).repeat(4, 1).repeat(4, 2)
    for prefix, count in (("train", 384), ("t10k", 100)):
        labels = np.arange(count) % 10
        images = patterns[labels] + rng.integers(0, 64, (count, 28, 28))
        write_split(folder, prefix, images, labels)
    return folder


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    """The arguments that name a text, and a tiny GPT-2 without dropout that knows its words."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("language")
    (folder / "text.txt").write_text("\n\n".join(" ".join(words) for words in PARAGRAPHS))
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*WORDS, "end"])}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 7, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(**sizes, **dropouts, bos_token_id=6, eos_token_id=6)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder / "text.txt", "--model", folder, "--lr", 0.01
