"""The disk that a finished LoRA run takes, against its final weights and its adapter.

It downloads the model from the Hugging Face Hub. Sizes do not depend on the text, so the tokens
are random. The default steps are the fewest that fill all 40 snapshots.
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from torch.utils.data import DataLoader

import thalweg as tw


def next_token_loss(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """Return the model's own loss."""
    return model(input_ids=tokens, labels=tokens).loss


def size_of(path: Path) -> int:
    """Return the bytes of a file, or of the files under a folder."""
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def main() -> None:
    """Train with the default snapshots and checkpoints, and print the sizes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=39)
    args = parser.parse_args()

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
    train = DataLoader(torch.randint(base.config.vocab_size, (args.steps, 8)), batch_size=1)
    with tempfile.TemporaryDirectory() as root:
        run = tw.fit(model, next_token_loss, train, tw.Recipe(steps=args.steps), root=root)
        run.model.save_pretrained(adapter_folder := Path(root, "adapter"))
        adapter = size_of(adapter_folder / "adapter_model.safetensors")
        final, whole = size_of(run.path / "model.safetensors"), size_of(run.path)
        for path in sorted(run.path.iterdir(), key=size_of, reverse=True):
            print(f"{path.name:24}{size_of(path) / 1e6:9.2f} MB")
        print(f"The run, with {len(run.snapshots)} snapshots: {whole / 1e6:.2f} MB")
    print(f"The adapter: {adapter / 1e6:.2f} MB")
    print(f"Beyond its final weights, the run takes {(whole - final) / adapter:.1f} adapters.")


if __name__ == "__main__":
    main()
