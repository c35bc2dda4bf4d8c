"""One image has the wrong scale and label. Find it from its spike, and fork past it."""

import argparse

from fashion_mnist import DEBIAN, dataset, loss
from fashion_mnist_models import mlp
from torch.utils.data import DataLoader

import thalweg as tw

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DEBIAN, help="the folder of IDX files")
    parser.add_argument("--sample", type=int, default=41237, help="the one to spoil")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--figure", default="mend_a_spike.png")
    args = parser.parse_args()

    images, labels = (pairs := dataset(args.data, "train")).tensors
    images[args.sample] *= 255
    labels[args.sample] = (labels[args.sample] + 5) % 10
    train = DataLoader(pairs, args.batch_size)
    test = DataLoader(dataset(args.data, "test"), batch_size=512)
    recipe = tw.Recipe(epochs=1, optimizer="sgd", lr=0.02, optimizer_args={"momentum": 0.9})

    run = tw.fit(mlp, loss, train, recipe, val=test)
    found = tw.explain(run, mlp, loss, train)
    print(found)
    if found.remedy is None:
        raise SystemExit(1)

    mended = tw.fit(mlp, loss, train, found.remedy, val=test, fork=(run, found.fork_step))
    print(tw.first_difference(run, mended))
    print(f"Accuracy of the run: {run.summary['val/accuracy']:.2%}")
    print(f"Accuracy of the fork: {mended.summary['val/accuracy']:.2%}")
    tw.figures.curve([run, mended], "train/loss").savefig(args.figure)
    print(f"Report: {tw.report(run)}")
