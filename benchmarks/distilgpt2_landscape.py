"""Draw a PCA plane through Hugging Face Trainer checkpoints of distilgpt2, and say what it took.

Training and drawing each have a process of their own, so that the peak memory is the plane's.
"""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from measuring import in_a_fresh_process, peak_memory

MODEL = "distilbert/distilgpt2"
TOKENS = 32


def passages():
    """Cut Python's own manual, which needs no download, into rows of tokens."""
    from transformers import AutoTokenizer

    text = " ".join(topics["specialnames"].split())[:20_000]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    rows = tokens.input_ids[0].unfold(0, TOKENS, TOKENS)
    return [{"input_ids": row, "labels": row} for row in rows]


def train(args, folder):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    settings = TrainingArguments(
        folder,
        max_steps=2 * args.checkpoints,
        save_steps=2,
        save_only_model=True,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    Trainer(model, settings, train_dataset=passages()[args.samples :]).train()


def draw(args, folder):
    import torch
    from transformers import AutoModelForCausalLM

    import thalweg as tw

    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    batch = torch.utils.data.default_collate(passages()[: args.samples])
    with torch.no_grad():
        model(**batch)  # so that the figure before the plane has the weights and one pass in it
    before, started, cpu = peak_memory(), time.perf_counter(), time.process_time()
    plane = tw.landscape(model, None, [batch], along=folder, size=args.size)
    seconds, cpu, peak = time.perf_counter() - started, time.process_time() - cpu, peak_memory()

    weights = sum(parameter.nbytes for parameter in model.parameters())
    print(f"{plane}, {args.samples} samples of {TOKENS} tokens")
    print(f"Steps {plane.path_steps.tolist()}, losses {plane.path_loss.round(4).tolist()}")
    print(f"Time: {seconds:.1f} s ({cpu:.1f} s of CPU, {torch.get_num_threads()} threads)")
    print(f"Peak memory: {peak / 1e9:.2f} GB, after {before / 1e9:.2f} GB for one forward pass")
    print(f"The plane added {(peak - before) / weights:.1f} copies of {weights / 1e6:.0f} MB")

    last = AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-{plane.path_steps[-1]}")
    with torch.no_grad():
        expected = last.eval()(**batch).loss.item()
    print(f"Loss at the centre: {plane.centre_loss:.6f}; by from_pretrained: {expected:.6f}")
    if args.out:
        plane.plot().savefig(args.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=6, help="of 328 MB each")
    parser.add_argument("--size", type=int, default=7)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--folder", help="keep the checkpoints here, and use those that are there")
    parser.add_argument("--out", help="a file for the picture")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or scratch
        if not any(Path(folder).glob("checkpoint-*")):
            in_a_fresh_process(train, args, folder)
        in_a_fresh_process(draw, args, folder)
