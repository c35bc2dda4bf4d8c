"""Fine-tune a causal language model on a text file. Kill it at any moment, and start it again."""

import argparse
from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    PreTrainedTokenizerBase,
)

import thalweg as tw


def passages(text: str, tokenizer: PreTrainedTokenizerBase, length: int) -> list[list[int]]:
    """The tokens of each paragraph, with long ones cut into pieces of at most `length`."""
    paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
    return [
        tokens[start : start + length]
        for tokens in tokenizer(paragraphs)["input_ids"]
        for start in range(0, len(tokens) - 1, length)  # a lone token predicts nothing
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file with blank lines between its paragraphs")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a passage")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=2, help="batches for each step")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--checkpoint-every", type=int, default=20, help="in steps")
    parser.add_argument("--figure", default="finetune_gpt2.png")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    samples = passages(args.text.read_text(encoding="utf-8"), tokenizer, args.length)
    if len(samples) < 10:
        parser.error(f"{args.text} has {len(samples)} passages; holding out a tenth needs 10")
    held_out = len(samples) // 10
    pad = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    train = DataLoader(samples[:-held_out], args.batch_size, shuffle=True, collate_fn=pad)
    val = DataLoader(samples[-held_out:], args.batch_size, collate_fn=pad)

    pretrained = partial(AutoModelForCausalLM.from_pretrained, args.model)
    print(f"Held-out loss before: {tw.evaluate(pretrained(), None, val)['loss']:.4f}")

    # With None for a loss, the model computes its own, and each batch counts by the tokens that it
    # scores. So a step's gradient is that of one large batch, however much of each is padding.
    recipe = tw.Recipe(
        steps=args.steps, accumulate=args.accumulate, lr=args.lr, schedule="warmup_cosine", clip=1.0
    )
    run = tw.fit(pretrained, None, train, recipe, val=val, checkpoint_every=args.checkpoint_every)
    print(f"Held-out loss after: {run.summary['val/loss']:.4f}")
    tw.figures.curve(run, "loss").savefig(args.figure)
    print(f"Report: {tw.report(run)}")
