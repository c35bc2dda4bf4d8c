"""Hugging Face models for text, images and speech, which compute their own losses."""

from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from architectures.architecture import CLASSES, Architecture

WORDS, IGNORED = 32, -100
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
# The default range leaves the loss of so narrow a model nearly constant.
ENCODER = SIZES | {"initializer_range": 0.3}
DECODER = TOKENS | ENCODER | {"num_key_value_heads": 1, "attention_dropout": 0.1}
VISION = ENCODER | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
TRANSLATOR = TOKENS | SEQ2SEQ | {"max_position_embeddings": 16, "decoder_start_token_id": 1}


def pretrained(kind, **config):
    """Build a model by its class's name, in eval mode as `from_pretrained` returns it."""
    import transformers

    model = getattr(transformers, kind)
    return model(model.config_class(**config)).eval()


gpt2 = partial(
    pretrained,
    "GPT2LMHeadModel",
    **TOKENS,
    n_embd=16,
    n_layer=1,
    n_head=2,
    n_positions=32,
    initializer_range=0.3,
)
llama = partial(pretrained, "LlamaForCausalLM", **DECODER)
bert = partial(pretrained, "BertForSequenceClassification", **TOKENS, **ENCODER, num_labels=CLASSES)
t5 = partial(
    pretrained,
    "T5ForConditionalGeneration",
    **TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    decoder_start_token_id=0,
)


def checkpointed_llama():
    model = llama(use_cache=False)
    model.gradient_checkpointing_enable()
    return model


def dynamic_rope():
    """Its frequencies, a buffer, and their length, an attribute, follow the longest text so far."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    return llama(max_position_embeddings=3, rope_parameters=rope)


def wav2vec2():
    """It has weight norm, skips layers at random, and masks frames with NumPy's generator."""
    return pretrained(
        "Wav2Vec2ForCTC",
        **TOKENS | ENCODER | {"num_hidden_layers": 2, "layerdrop": 0.3},
        conv_dim=[8],
        conv_stride=[4],
        conv_kernel=[4],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.2,
        mask_time_length=2,
        ctc_loss_reduction="mean",
    )


def whisper():
    return pretrained(
        "WhisperForConditionalGeneration",
        **TOKENS | SEQ2SEQ | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
        num_mel_bins=4,
        max_source_positions=6,
        max_target_positions=16,
    )


def masked_autoencoder():
    decoder = {f"decoder_{name}": size for name, size in SIZES.items()}
    return pretrained("ViTMAEForPreTraining", **VISION, **decoder, mask_ratio=0.5)


def clip():
    sides = {"text_config": TOKENS | ENCODER, "vision_config": VISION}
    return pretrained("CLIPModel", **sides, projection_dim=8)


def segformer():
    return pretrained(
        "SegformerForSemanticSegmentation",
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[8, 16],
        sr_ratios=[2, 1],
        patch_sizes=[3, 3],
        strides=[2, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
        initializer_range=0.3,
        num_labels=CLASSES,
    )


def words(index):
    # Validation starts with a longest text, so dynamic RoPE is alike in a new and a trained model.
    return torch.randint(3, WORDS, (3 + index * 3 % 7,))


def text(index):
    ids = words(index)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def masked_text(index):
    sample = text(index)
    hidden = torch.arange(len(sample["labels"])) % 3 == 0
    ids = sample["input_ids"]
    return sample | {"input_ids": ids.where(~hidden, 1), "labels": ids.where(hidden, IGNORED)}


def labelled_text(index):
    return text(index) | {"labels": torch.tensor(index % CLASSES)}


def text_pair(index):
    return text(index) | {"labels": words(index + 1)}


def image(index):
    return {"pixel_values": torch.randn(3, 8, 8)}


def labelled_image(index):
    return image(index) | {"labels": torch.tensor(index % CLASSES)}


def segmented_image(index):
    return image(index) | {"labels": torch.randint(CLASSES, (8, 8))}


def captioned_image(index):
    return image(index) | {"input_ids": torch.cat([words(index), torch.tensor([2])])}


def waveform(index):
    return {"input_values": torch.randn(96), "labels": words(index)}


def spectrogram(index):
    return {"input_features": torch.randn(4, 12), "labels": words(index)}


def padded(samples):
    def join(name):
        column = [sample[name] for sample in samples]
        if column[0].ndim != 1:
            return torch.stack(column)
        return pad_sequence(column, True, padding_value=IGNORED if name == "labels" else 0)

    return {name: join(name) for name in samples[0]}


def labels(batch):
    return (batch["labels"] != IGNORED).sum()


def shifted_labels(batch):
    return (batch["labels"][:, 1:] != IGNORED).sum()


def whole_output(model, batch):
    return model(**batch)


def loss_on_every_layer(model, batch):
    """The model collects its hidden states with hooks, which its first call installs."""
    output = model(**batch, output_hidden_states=True)
    return output.loss + sum(state.square().mean() for state in output.hidden_states)


def contrastive_loss(model, batch):
    return model(**batch, return_loss=True).loss


hugging_face = partial(Architecture, loss=None, loader=partial(DataLoader, collate_fn=padded))
causal = partial(hugging_face, sample=text, items=shifted_labels)

ARCHITECTURES = {
    "gpt2": causal(gpt2, quick=True),
    "llama_checkpointed": causal(checkpointed_llama),
    "llama_dynamic_rope": causal(dynamic_rope),
    "llama_whole_output": causal(llama, loss=whole_output),
    "mixtral": causal(partial(pretrained, "MixtralForCausalLM", **DECODER, num_local_experts=4)),
    "mamba": causal(
        partial(pretrained, "MambaForCausalLM", **TOKENS, hidden_size=16, num_hidden_layers=1)
    ),
    # These two are causal models whose labels come shifted already.
    "bart_decoder": causal(partial(pretrained, "BartForCausalLM", **TRANSLATOR), items=labels),
    "xlnet": causal(
        partial(
            pretrained, "XLNetLMHeadModel", **TOKENS, d_model=16, n_layer=1, n_head=2, d_inner=32
        ),
        items=labels,
    ),
    "bert": hugging_face(bert, labelled_text),
    "bert_hidden_states": hugging_face(bert, labelled_text, loss=loss_on_every_layer, quick=True),
    "bert_masked": hugging_face(
        partial(pretrained, "BertForMaskedLM", **TOKENS, **ENCODER), masked_text, items=labels
    ),
    "t5": hugging_face(t5, text_pair, items=labels),
    "marian": hugging_face(
        partial(pretrained, "MarianMTModel", **TRANSLATOR), text_pair, items=labels
    ),
    "wav2vec2": hugging_face(wav2vec2, waveform),
    "whisper": hugging_face(whisper, spectrogram, items=labels),
    "vit": hugging_face(
        partial(pretrained, "ViTForImageClassification", **VISION, num_labels=CLASSES),
        labelled_image,
    ),
    "vit_mae": hugging_face(masked_autoencoder, image),
    "segformer": hugging_face(segformer, segmented_image),
    "clip": hugging_face(clip, captioned_image, loss=contrastive_loss),
}
