"""The examples of real jobs at a tiny size. Each is killed, and started again."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.examples import EXAMPLES, PARAGRAPHS, WORDS, is_drawn, numbers_after, only_run
from support.jobs import assert_same_bits

import thalweg as tw

# Has each `fit` checkpoint at every other step, and kills the process at the nth step of them all.
HARNESS = """
import os, runpy, signal, sys
from functools import partial

import thalweg as tw

left, *sys.argv = sys.argv[1:]
left = [int(left)]


def kill(result):
    left[0] -= 1
    if not left[0]:
        os.kill(os.getpid(), signal.SIGKILL)


{prelude}
tw.fit = partial(tw.fit, checkpoint_every=2, hooks=[kill])
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
TESTS = Path(__file__).parents[1]
WITH_TIMM = f"""
sys.path[:0] = {[str(TESTS), str(TESTS.parent / ".venv" / "vision")]}
import architectures, timm
"""


def results(root):
    found = {}
    for run in map(tw.Run.open, Path(root).iterdir()):
        media = {n: [p.read_bytes() for p in files.values()] for n, files in run.media.items()}
        tensors = tw.load(run.path / "model.safetensors"), run.ema
        found[run.path.name] = tensors, run.history | {"seconds": 0}, media
    return found


@pytest.fixture
def killed_and_resumed(script):
    """Check that a kill changes nothing that an example stores, and return what it prints."""

    def run(name, *flags, after, prelude=""):
        harness, command = script(HARNESS.format(prelude=prelude)), (EXAMPLES / name, *flags)
        harness.run(-1, *command)
        Path("runs").rename("unbroken")
        harness.run(after, *command, code=-9)
        ended = harness.run(-1, *command)
        assert "Resuming" in ended.err
        assert "is not stored" not in ended.err

        resumed, unbroken = results("runs"), results("unbroken")
        assert resumed.keys() == unbroken.keys()
        for key, (tensors, *rest) in resumed.items():
            assert_same_bits(tensors, unbroken[key][0])
            np.testing.assert_equal(rest, list(unbroken[key][1:]))
        return ended.out

    return run


@pytest.mark.slow
def test_lora_learns_a_streamed_text_and_its_adapter_loads_in_peft(killed_and_resumed, language):
    from peft import PeftModel
    from transformers import GPT2LMHeadModel

    text, _, folder, *_ = language
    flags = "--text", text, "--model", folder, "--held-out", 4, "--lr", 0.05, "--prompt", "the"
    lengths = "--steps", 20, "--val-every", 8, "--new-tokens", 3, "--size", 3
    out = killed_and_resumed("finetune_lora.py", *flags, *lengths, after=12)

    model = PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained(folder), "adapter")
    held_out = [torch.tensor([[WORDS.index(word) for word in words]]) for words in PARAGRAPHS[:4]]
    losses = [model(tokens, labels=tokens).loss.item() for tokens in held_out]
    wanted = np.average(losses, weights=[tokens.numel() - 1 for tokens in held_out])
    assert numbers_after("Held-out loss after", out) == pytest.approx([wanted], abs=1e-4)
    assert wanted < numbers_after("Held-out loss before", out)[0]
    assert re.findall(r"^Step (\d+): 'the ", out, re.MULTILINE) == ["8", "16", "20"]
    ends = numbers_after("Held-out loss before", out)[0], wanted
    assert numbers_after("Loss along the path", out) == pytest.approx(ends, abs=2e-4)
    assert numbers_after("Sharpness", out)[0] > 0
    assert is_drawn("finetune_lora")


@pytest.mark.slow
def test_a_resnet_is_unfrozen_in_stages_and_averaged(killed_and_resumed, data):
    # Untrained weights in the place of the hub's, for the smallest of timm's ResNets.
    saving = (
        'timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "hub", None, None, True)'
    )
    prelude = f"{WITH_TIMM}\nos.path.exists('hub') or {saving}"
    flags = "--data", data, "--model", "local-dir:hub", "--images", 64, "--steps", 10
    out = killed_and_resumed("finetune_resnet.py", *flags, after=4, prelude=prelude)

    run = only_run()
    rates = {name: column for name, column in run.history.items() if name.startswith("lr/")}
    starts = {name: np.argmax(column > 0) for name, column in rates.items()}
    assert starts == {"lr/fc.*": 0, "lr/layer3.*,layer4.*": 2, "lr/*": 4}
    accuracy = 100 * run.summary["val/ema/accuracy"]
    assert numbers_after("Accuracy of their average", out) == pytest.approx([accuracy], abs=0.01)
    assert is_drawn("finetune_resnet")


@pytest.mark.slow
def test_a_gan_trains_both_children_and_keeps_its_samples(killed_and_resumed, data):
    out = killed_and_resumed("gan.py", "--data", data, "--steps", 20, after=12)

    run = only_run()
    first, *_, last = map(tw.load, run.snapshots.values())
    assert not any(torch.equal(first[name], last[name]) for name in first if "weight" in name)
    assert list(run.media["samples"]) == list(range(2, 21, 2))
    assert "data:image/png" in Path(re.search("Report: (.+)", out)[1]).read_text()
    assert is_drawn("gan")


@pytest.mark.slow
def test_muon_and_adamw_are_compared_at_their_best_rates(killed_and_resumed):
    flags = "--steps", 6, "--val-every", 2, "--rates", 1e-4, 1e-2
    out = killed_and_resumed("muon_gpt.py", *flags, after=16)

    runs = [run for run in map(tw.Run.open, Path("runs").iterdir()) if run.recipe["lr"] == 1e-2]
    target = max(run.summary["val/loss"] for run in runs)
    for run in runs:
        steps = next(n for n in (2, 4, 6) if run.history["val/loss"][n - 1] <= target)
        printed = numbers_after(f"Best of {run.recipe['optimizer']}", out)
        assert printed == pytest.approx([1e-2, target, steps], abs=1e-4)
    assert len(runs) == 2
    assert is_drawn("muon_gpt")


@pytest.mark.slow
def test_optuna_prunes_trials_and_a_new_start_repeats_its_study(killed_and_resumed, data, script):
    flags = "--data", data, "--trials", 7, "--steps", 6, "--val-every", 2
    out = killed_and_resumed("optuna_pruning.py", *flags, after=22)

    lengths = [len(tw.Run.open(path).history["step"]) for path in Path("runs").iterdir()]
    assert len(lengths) == 7
    assert 0 < sum(length < 6 for length in lengths) <= len(numbers_after("Pruned trials", out))
    again = script(HARNESS.format(prelude="")).run(-1, EXAMPLES / "optuna_pruning.py", *flags).out
    assert again.count(": 0 steps trained now") == 7
    assert again.splitlines()[-2:] == out.splitlines()[-2:]
