"""Each example, from its command line to its figure, at a tiny size."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.examples import EXAMPLES, PARAGRAPHS, WORDS, example, is_drawn, numbers_after, only_run
from support.idx import write_split
from support.processes import wait_until

import thalweg as tw


def test_the_convnet_is_within_its_limits_and_prints_its_last_accuracy(data):
    from convnet import convnet
    from fashion_mnist import dataset

    out = example("convnet").run("--data", data, "--epochs", 5).out

    model = tw.Run.open(only_run().path, model=convnet).model.eval()
    images, labels = dataset(data, "test").tensors
    correct = (model(images).argmax(1) == labels).sum().item()
    assert numbers_after("Test accuracy", out) == [correct]
    assert correct > 80
    assert numbers_after("Parameters", out)[0] < 100_000
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in model) == 2
    assert is_drawn("convnet")


def test_a_loop_with_an_engine_learns_and_writes_nothing(data):
    out = example("own_loop").run("--data", data, "--epochs", 4).out

    assert numbers_after("Test accuracy after epoch 4", out)[0] > 90
    assert not any(Path().iterdir())


def test_a_plain_loops_landscape_goes_through_its_last_checkpoint(data):
    from fashion_mnist import dataset, loss
    from fashion_mnist_models import mlp

    out = example("own_landscape").run("--data", data, "--epochs", 3).out

    model = mlp()
    model.load_state_dict(torch.load("checkpoints/epoch-3.pt")["model"])
    expected = loss(model, dataset(data, "train").tensors)["loss"].item()
    assert numbers_after("Loss", out) == pytest.approx([expected], abs=1e-4)
    assert numbers_after("Variance", out) == [100]  # three points lie in a plane
    assert is_drawn("own_landscape")


@pytest.mark.parametrize(("lr", "verdict"), [(0.001, "It stays below"), (0.2, "First at")])
def test_sharpness_is_tracked_and_compared_with_the_edge(data, lr, verdict):
    flags = ("--images", 20, "--steps", 4, "--every", 2, "--lr", lr)
    out = example("edge_of_stability").run("--data", data, *flags).out

    history = only_run().history
    assert history["step"][np.isfinite(history["sharpness"])].tolist() == [1, 2, 4]
    assert (np.nanmax(history["sharpness"]) >= 2 / lr) == (verdict == "First at")
    assert numbers_after(f"{verdict} 2/lr", out)[0] == 2 / lr
    assert is_drawn("edge_of_stability")


def test_networks_with_and_without_skips_are_measured_at_their_own_weights(data):
    from fashion_mnist import dataset, loss
    from skip_connections import network

    flags = ("--blocks", 2, "--images", 64, "--epochs", 2, "--size", 5)
    out = example("skip_connections").run("--data", data, *flags).out

    for name, skip in (("plain", False), ("residual", True)):
        model = tw.Run.open(only_run(name).path, model=network(2, skip)).model.eval()
        expected = loss(model, dataset(data, "train")[:64])["loss"].item()
        assert numbers_after(name, out)[0] == pytest.approx(expected, abs=1e-3)
    assert numbers_after("plain", out) != numbers_after("residual", out)
    assert is_drawn("skip_connections")


def test_the_measures_of_smoothness_have_their_closed_forms():
    from skip_connections import convex_share, local_minima, roughness

    x, y = np.mgrid[-4:5, -4:5]
    slope, bowl, egg_box = x + 2 * y, x**2 + y**2, np.cos(np.pi * x) + np.cos(np.pi * y)
    assert [local_minima(surface) for surface in (slope, bowl, egg_box)] == [0, 1, 16]
    assert [roughness(surface) for surface in (slope, bowl)] == [0, 1]
    tilted_bowl, saddle = bowl + 1.9 * x * y, bowl + 2.1 * x * y
    assert [convex_share(surface) for surface in (tilted_bowl, saddle, -bowl)] == [1, 0, 0]


@pytest.mark.slow
def test_only_runs_from_different_weights_have_a_barrier(data):
    out = example("mode_connectivity").run("--data", data, "--epochs", 8).out

    assert numbers_after("Different", out)[0] > 10 * numbers_after("Same", out)[0]
    assert len({folder.name for folder in Path("runs").glob("initial*")}) == 4
    assert is_drawn("mode_connectivity")


def test_a_step_over_padded_batches_counts_each_token_once(language):
    from transformers import GPT2LMHeadModel

    example("finetune_gpt2").run(*language, "--steps", 1, "--batch-size", 4, "--accumulate", 7)

    model = GPT2LMHeadModel.from_pretrained(language[2])
    unpadded = [torch.tensor([WORDS.index(word) for word in words]) for words in PARAGRAPHS[:27]]
    logits = torch.cat([model(tokens[None]).logits[0, :-1] for tokens in unpadded])
    loss = F.cross_entropy(logits, torch.cat([tokens[1:] for tokens in unpadded]))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    history = only_run().history
    assert history["train/loss"] == pytest.approx([loss.item()], rel=1e-5)
    assert history["grad_norm"] == pytest.approx([norm.item()], rel=1e-4)


@pytest.mark.slow
def test_a_killed_fine_tuning_ends_with_the_bits_of_an_unbroken_one(language):
    script, flags = example("finetune_gpt2"), (*language, "--steps", 30, "--checkpoint-every", 5)
    out = script.run(*flags).out
    unbroken = tw.load(only_run().path / "model.safetensors")
    Path("runs").rename("unbroken")

    started = script.start(*flags)
    wait_until(lambda: any(Path("runs").glob("*/checkpoints/step-*")))
    started.process.kill()
    started.wait()
    assert only_run().status == "interrupted"
    assert script.run(*flags).out == out

    resumed = tw.load(only_run().path / "model.safetensors")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert numbers_after("Held-out loss after", out) < numbers_after("Held-out loss before", out)
    assert Path(out.splitlines()[-1].removeprefix("Report: ")).is_file()
    assert is_drawn("finetune_gpt2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "parameters"), [("mlp", 247766), ("lenet", 61706), ("resnet", 28410)]
)
def test_fashion_mnist_runs_on_a_folder_of_idx_files(tmp_path, model, parameters):
    images = np.random.default_rng(0).integers(256, size=(8, 28, 28))
    for prefix, count in (("train", 8), ("t10k", 2)):
        write_split(tmp_path, prefix, images[:count], np.arange(count), ".gz")
    done = example("fashion_mnist").run("--model", model, "--data", tmp_path)
    page = Path(re.search(r"Report: (.+)", done.out)[1]).read_text()
    assert f"{parameters:,} parameters" in page
    assert page.count("<figcaption>Contour map") == 2


def test_a_spike_is_traced_to_its_image_and_a_fork_gets_past_it(data):
    out = example("mend_a_spike").run("--data", data, "--sample", 301, "--batch-size", 8).out

    assert re.search(
        r"^Step 38: The cause is in the data\..*gradient norm: 301 ", out, re.MULTILINE
    )
    assert "They part at step 38, in the samples." in out
    assert numbers_after("Accuracy of the fork", out) > numbers_after("Accuracy of the run", out)
    assert "data:image/png" in Path(re.search("Report: (.+)", out)[1]).read_text()
    assert is_drawn("mend_a_spike")


def test_the_mask_of_floats_is_named_at_the_line_that_the_readme_quotes():
    out = example("name_the_bug").run("--steps", 3).out

    line = re.search(r"See (name_the_bug.py:.*)", (EXAMPLES.parent / "README.md").read_text())[1]
    assert f"{line}\n" in out
    assert re.findall(r"torch\.(\w+): (\d) found", out) == [("float32", "1"), ("bool", "0")]


def test_the_gpt_cannot_see_the_future():
    model, tokens = runpy.run_path(EXAMPLES / "muon_gpt.py")["GPT"](), torch.randint(256, (2, 9))
    torch.testing.assert_close(model(tokens)[:, :4], model(tokens[:, :4]))
