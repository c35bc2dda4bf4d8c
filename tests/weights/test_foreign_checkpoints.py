"""Checkpoints that other libraries write, compared with the weights that they were given."""

import argparse
import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.jobs import assert_same_bits, loader, noisy_net

import thalweg as tw
from thalweg.weights.files import read_weights
from thalweg.weights.series import find_checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the libraries' own advice


def parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def stored(source, model):
    found = find_checkpoints(source).items()
    return {step: dict(read_weights(path, model, "").parameters) for step, path in found}


def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def test_lightnings_checkpoints_are_read_by_step():
    lightning = pytest.importorskip("lightning.pytorch")
    seen = {}

    class Task(lightning.LightningModule):
        def __init__(self, folder, options):
            super().__init__()
            self.save_hyperparameters()  # objects that `weights_only=True` alone refuses
            self.classifier = noisy_net()
            self.register_buffer("class_weights", torch.ones(3))

        def training_step(self, batch):
            return F.cross_entropy(self.classifier(batch[0]), batch[1], self.class_weights)

        def on_train_epoch_end(self):
            seen[self.global_step] = parameters(self.classifier)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    task = Task(Path("data"), argparse.Namespace(width=3))
    saving = lightning.callbacks.ModelCheckpoint("out", save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saving], **quiet)
    trainer.fit(task, loader())

    assert list(stored("out", noisy_net())) == [5, 10, 15]
    assert_same_bits(stored("out", noisy_net()), seen)
    assert_same_bits(stored("out", task)[15], parameters(task))


@pytest.mark.parametrize("safe", [True, False])
def test_accelerates_states_and_shards_are_read(safe):
    accelerate = pytest.importorskip("accelerate")
    project = accelerate.utils.ProjectConfiguration("out", automatic_checkpoint_naming=True)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    model = noisy_net()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
    seen = {}
    for step, (x, y) in enumerate(loader(88)):
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        accelerator.save_state(safe_serialization=safe)
        seen[step] = parameters(model)
    accelerator.save_model(model, "shards", max_shard_size=300, safe_serialization=safe)

    assert list(stored("out", noisy_net())) == list(range(11))
    assert_same_bits(stored("out", noisy_net()), seen)
    assert len(list(Path("shards").glob("*-of-*"))) > 1
    assert_same_bits(list(stored("shards", noisy_net()).values()), [seen[10]])


def test_the_hugging_face_trainers_checkpoints_are_read_by_step():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model, seen = gpt2(), {}

    class Watch(transformers.TrainerCallback):
        def on_save(self, args, state, control, **others):
            seen[state.global_step] = parameters(model)

    settings = transformers.TrainingArguments(
        "out", max_steps=12, save_steps=4, learning_rate=0.01, use_cpu=True, report_to="none"
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[Watch()])
    trainer.train()
    trainer.save_model()

    assert b"lm_head" not in Path("out/checkpoint-4/model.safetensors").read_bytes()  # it is tied
    for source in ("out", "out/checkpoint-*"):
        assert list(stored(source, gpt2())) == [4, 8, 12]
        assert_same_bits(stored(source, gpt2()), seen)


def test_sharded_half_precision_weights_of_a_base_model():
    model = gpt2().bfloat16()
    model.transformer.save_pretrained("base", max_shard_size=1000)
    assert len(list(Path("base").glob("*-of-*"))) > 1
    assert_same_bits(dict(read_weights("base", gpt2(), "").parameters), parameters(model))


def test_a_model_that_transformers_saves_under_older_names():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 16}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, num_hidden_layers=1)
    )
    model.save_pretrained("vit")
    if load_file("vit/model.safetensors").keys() == model.state_dict().keys():
        pytest.skip("this release of transformers renames nothing")
    found = read_weights("vit", copy.deepcopy(model), "").parameters
    assert_same_bits(dict(found), parameters(model))


def test_lightning_may_leave_out_what_is_frozen():
    lightning = pytest.importorskip("lightning.pytorch")
    task = lightning.LightningModule()
    task.backbone, task.head = noisy_net().requires_grad_(False), torch.nn.Linear(3, 3)
    state = {"head.weight": torch.ones(3, 3), "head.bias": torch.ones(3)}
    with pytest.raises(ValueError, match="lacks the parameter 'backbone"):
        read_weights({"state_dict": state}, task, "")
    task.strict_loading = False
    found = read_weights({"state_dict": state}, task, "").parameters
    assert_same_bits(dict(found), parameters(task) | state)
    with pytest.raises(ValueError, match=r"lacks the parameter 'head\.bias'"):
        read_weights({"head.weight": torch.ones(3, 3)}, task, "")


def test_accelerate_loads_our_files():
    accelerate = pytest.importorskip("accelerate")
    saved, model = noisy_net(), noisy_net()
    tw.save(saved.state_dict(), "model.safetensors")
    accelerate.load_checkpoint_in_model(model, "model.safetensors")
    assert_same_bits(model, saved)
