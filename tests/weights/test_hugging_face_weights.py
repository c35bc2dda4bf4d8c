"""Published checkpoints' oddities, compared with what `from_pretrained` makes of them."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.jobs import assert_same_bits
from torch import nn

import thalweg as tw
from thalweg.weights.files import read_weights

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the library's own advice

FILE = "saved/model.safetensors"
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 16, "max_position_embeddings": 8}
SPEECH = SIZES | {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
SPEECH |= {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 2}


def build(name, **settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)  # so that no two biases are alike
    return model


def publish(model, change=lambda state: state):
    model.save_pretrained("saved")
    save_file(change(load_file(FILE)), FILE, {"format": "pt"})


def without(word):
    return lambda state: {key: value for key, value in state.items() if word not in key}


def assert_read_as_loaded(model, source="saved", unused=None):
    expected = dict(type(model).from_pretrained("saved").named_parameters())
    expected |= {unused: model.get_parameter(unused)} if unused else {}
    found = dict(read_weights(source, model, "", strict=not unused).parameters)
    assert_same_bits(found, {name: value.detach() for name, value in expected.items()})


@pytest.mark.parametrize("name", ["MarianMTModel", "MarianModel"])
def test_position_tables_that_are_never_saved(name, capsys):
    settings = {"vocab_size": 16, "d_model": 16, "pad_token_id": 1, "decoder_start_token_id": 1}
    settings |= {"encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 8}
    settings |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    publish(build("MarianMTModel", **settings))
    assert not any("embed_positions" in key for key in load_file(FILE))
    assert_read_as_loaded(build(name, **settings))
    assert "embed_positions.weight' and 1 more, so the model's own" in capsys.readouterr().err


def test_a_speech_model_with_old_keys_and_no_mask_embedding():
    def aged(state):
        g, v = (f"parametrizations.weight.original{at}" for at in (0, 1))
        state = without("masked_spec_embed")(state)
        return {k.replace(g, "weight_g").replace(v, "weight_v"): t for k, t in state.items()}

    publish(build("Wav2Vec2ForCTC", **SPEECH), aged)
    assert_read_as_loaded(build("Wav2Vec2ForCTC", **SPEECH), unused="wav2vec2.masked_spec_embed")


@pytest.mark.parametrize(
    ("name", "settings", "missing"),
    [
        ("Wav2Vec2ForCTC", SPEECH, "lm_head.bias"),
        ("Wav2Vec2ForPreTraining", SPEECH, "wav2vec2.masked_spec_embed"),
        ("BertForSequenceClassification", TEXT, "bert.pooler.dense.weight"),
    ],
)
def test_a_parameter_that_matters_must_be_there(name, settings, missing):
    publish(build(name, **settings), without(missing))
    with pytest.raises(ValueError, match=f"lacks the parameter '{missing}'"):
        read_weights("saved", build(name, **settings), "")


def test_a_line_may_lack_only_what_its_loss_does_not_read():
    def on(output):
        return lambda model, batch: model(batch[0])[output].exp().mean()

    publish(build("BertForMaskedLM", **TEXT))  # which has no pooler
    model, batches = build("BertModel", **TEXT), [(torch.randint(16, (4, 5)),)]
    options = {"between": ("saved", model), "size": 3, "progress": False}
    expected = on("last_hidden_state")(type(model).from_pretrained("saved"), batches[0]).item()
    line = tw.line(model, on("last_hidden_state"), batches, **options)
    assert line.loss[0] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match=r"saved lacks the parameter 'pooler\.dense\.weight'"):
        tw.line(model, on("pooler_output"), batches, **options)


def test_gamma_beta_and_the_head_of_another_task(capsys):
    def aged(state):
        state = {k.replace("LayerNorm.weight", "LayerNorm.gamma"): t for k, t in state.items()}
        return {k.replace("LayerNorm.bias", "LayerNorm.beta"): t for k, t in state.items()}

    publish(build("BertForPreTraining", **TEXT), aged)
    for name in ("BertForPreTraining", "BertModel", "BertForMaskedLM"):
        assert_read_as_loaded(build(name, **TEXT))
    assert "and 3 more of saved: this model has another head" in capsys.readouterr().err


def test_further_layers_are_no_head():
    publish(build("BertForPreTraining", **TEXT | {"num_hidden_layers": 2}))
    with pytest.raises(ValueError, match=r"has 'bert\.encoder\.layer\.1\..*which the model lacks"):
        read_weights("saved", build("BertForMaskedLM", **TEXT), "")


def test_a_buffer_that_each_layer_once_had():
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    publish(build("LlamaForCausalLM", **TEXT), lambda state: state | old)
    assert_read_as_loaded(build("LlamaForCausalLM", **TEXT))


def test_experts_that_are_saved_one_by_one():
    settings = TEXT | {"num_local_experts": 12, "num_key_value_heads": 2, "intermediate_size": 128}
    publish(build("MixtralForCausalLM", **settings))
    model = build("MixtralForCausalLM", **settings)
    assert_read_as_loaded(model)
    state = load_file(FILE)
    with pytest.raises(ValueError, match=r"experts\.(gate_up_proj|11)"):
        read_weights(without("experts.11.w1")(state), model, "")


def test_a_model_inside_the_users_module():
    saved = build("ViTModel", **SIZES, image_size=16)
    publish(saved)
    model = nn.ModuleDict({"backbone": build("ViTModel", **SIZES, image_size=16)})
    expected = {f"backbone.{name}": p.detach() for name, p in saved.named_parameters()}
    assert_same_bits(dict(read_weights("saved", model, "").parameters), expected)
