"""The time of `tw.sharpness`, and the memory of diagnostics on a LoRA fine-tune.

time     Beside 20 plain Lanczos steps, on small models. It takes about a minute.
memory   Peak resident memory, each call in a fresh process, beside what the call must run anyway.
         It downloads the language model, needs Linux, and takes about five minutes.
"""

import argparse
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import torch
from gpu_models import LSTM, Job, ViT, cross_entropy, gpt, mlp, resnet
from measuring import in_a_fresh_process, row
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

import thalweg as tw

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

JOBS = {
    "MLP": Job(partial(mlp, 784, 256, 128, 100, 10), (128, 784), 10),
    "Wide MLP": Job(partial(mlp, 784, 3072, 2048, 10), (16, 784), 10),
    "ResNet": Job(partial(resnet, [1, 1, 1], 10, width=16), (32, 3, 32, 32), 10),
    "ViT": Job(partial(ViT, 64, width=128, depth=2), (16, 3, 64, 64), 10),
    "GPT": Job(partial(gpt, 65, 32, width=128, depth=2), (8, 32), 65, "tokens"),
    "LSTM": Job(partial(LSTM, 64), (16, 16), 64, "tokens"),
}


def gradient_of(model, loss, batch):
    weights = [p for p in model.parameters() if p.requires_grad]
    with sdpa_kernel(SDPBackend.MATH):
        parts = torch.autograd.grad(loss(model, batch), weights, create_graph=True)
    return torch.cat([part.flatten() for part in parts]), weights


def product_of(gradient, weights, vector):
    parts = torch.autograd.grad(gradient, weights, vector, retain_graph=True)
    return torch.cat([part.flatten() for part in parts])


def plain_lanczos(model, batch, steps=20):
    """The three-term recurrence: no basis, and no test of convergence."""
    gradient, weights = gradient_of(model, cross_entropy, batch)
    current = torch.nn.functional.normalize(torch.randn_like(gradient), dim=0)
    previous, off_diagonal, band = 0, 0, torch.zeros(steps + 1, steps)
    for step in range(steps):
        following = product_of(gradient, weights, current) - off_diagonal * previous
        band[step, step] = diagonal = following @ current
        following -= diagonal * current
        band[step + 1, step] = off_diagonal = following.norm()
        previous, current = current, following / off_diagonal
    return float(torch.linalg.eigvalsh(band[:steps])[-1])


def time_table(args):
    clock = time.process_time if args.cpu_time else time.perf_counter

    def timed(function, *arguments):
        start = clock()
        return function(*arguments), clock() - start

    row("Model", "Parameters", "Products", "20 plain steps", "`sharpness`", "Ratio", "Difference")
    print("|---" * 7 + "|")
    # An untrained model has no outlier, so its search is the longest.
    cases = [(name, job, 40) for name, job in JOBS.items()]
    cases += [(f"{name}, untrained", JOBS[name], 0) for name in ("MLP", "ResNet", "LSTM")]
    for name, job, steps in cases:
        torch.manual_seed(0)
        model = job.model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)
        for batch in job.batches(steps, torch.device("cpu")):
            optimizer.zero_grad()
            cross_entropy(model, batch).backward()
            optimizer.step()
        batch = job.samples(16, seed=99)
        ours = partial(tw.sharpness, model.eval(), cross_entropy, [batch], progress=False)
        with mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as spy:
            ours()  # which also loads the code
        products = spy.call_count - 1
        spy.reset_mock()  # it holds each call's vectors
        rounds = [(*timed(plain_lanczos, model, batch), *timed(ours)) for _ in range(args.rounds)]
        expected, plain, found, own = zip(*rounds, strict=True)
        ratio = median(b / a for a, b in zip(plain, own, strict=True))
        difference = abs(found[0].eigenvalues[0] / median(expected) - 1)
        size = sum(p.numel() for p in model.parameters())
        seconds = f"{median(plain):.3f} s", f"{median(own):.3f} s"
        row(name, f"{size:,}", products, *seconds, f"{ratio:.2f}", f"{difference:.0e}")


def next_token_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def passages(args):
    """Cut Python's own manual, which needs no download, into rows of tokens."""
    import python_reference
    from transformers import AutoTokenizer

    text = " ".join(python_reference.paragraphs())[:5000]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    return tokens[0].unfold(0, args.length, args.length)


def train(args, root):
    from finetune_lora import with_lora

    rows = passages(args)
    data, recipe = DataLoader(rows[args.samples :], 2), tw.Recipe(steps=8, lr=2e-3)
    model = partial(with_lora, args.model)
    run = tw.fit(model, next_token_loss, data, recipe, root=root, progress=False)
    return run.path, rows[: args.samples].tolist()


@torch.no_grad()
def forward_pass(model, loss, data):
    loss(model, data[0])


def hessian_product(model, loss, data):
    gradient, weights = gradient_of(model, loss, data[0])
    product_of(gradient, weights, torch.randn_like(gradient))


def forget_peak():
    """Loading holds the file of the weights beside the model, which would hide a call's memory."""
    Path("/proc/self/clear_refs").write_text("5")


def peak_of(name, args, path, rows):
    """Return the peak of this process, during the call."""
    from finetune_lora import with_lora

    data, loss, plane = [torch.tensor(rows)], next_token_loss, {"size": 5, "progress": False}
    if plain := {"A forward pass": forward_pass, "A Hessian product": hessian_product}.get(name):
        model = with_lora(args.model).eval()
        forget_peak()
        plain(model, loss, data)
    else:
        run = tw.Run.open(path, model=partial(with_lora, args.model))
        direct, diagnose = (run.model, loss, data), partial(tw.diagnose, run, loss, data, **plane)
        forget_peak()
        {
            "PCA plane": partial(tw.landscape, *direct, along=run, **plane),
            "PCA plane by `diagnose`": partial(diagnose, parts=["pca"]),
            "Sharpness": partial(tw.sharpness, *direct),
            "Spectrum": partial(tw.curvature.spectrum, *direct),
            "Spectrum by `diagnose`": partial(diagnose, parts=["spectrum"]),
        }[name]()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_table(args):
    groups = {
        "A forward pass": ["PCA plane", "PCA plane by `diagnose`"],
        "A Hessian product": ["Sharpness", "Spectrum", "Spectrum by `diagnose`"],
    }
    with tempfile.TemporaryDirectory() as root:
        path, rows = in_a_fresh_process(train, args, root)
        row("Call", "Peak", "Ratio")
        print("|---" * 3 + "|")
        for plain, calls in groups.items():
            least = in_a_fresh_process(peak_of, plain, args, path, rows)
            row(f"{plain}, in plain PyTorch", f"{least / 1e6:,.0f} MB", 1)
            for name in calls:
                peak = in_a_fresh_process(peak_of, name, args, path, rows)
                row(name, f"{peak / 1e6:,.0f} MB", f"{peak / least:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=["time", "memory"])
    parser.add_argument("--rounds", type=int, default=3, help="of which the median is given")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=2, help="for the language model")
    parser.add_argument("--length", type=int, default=16, help="of each sample, in tokens")
    args = parser.parse_args()
    {"time": time_table, "memory": memory_table}[args.table](args)
