"""After an edit that changes the weights, a start in the same root gives a fresh run's result."""

import gzip
import io
import json
import os
import sqlite3
import tarfile
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import save
from scipy.io import savemat
from support.user_scripts import (
    WORDS,
    Case,
    Project,
    exporting,
    hdf5,
    labels,
    npy,
    parquet,
    png,
    replacing,
    sentences,
    table,
    wav,
    word_tokenizer,
    writing,
)


def linked_hdf5(path):
    import h5py

    hdf5(x=h5py.ExternalLink("raw/scan.h5", "/x"), y=labels())(path)


def database(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("create table samples (id integer primary key, a, b, c, d, label)")
        rows = [(i, *row, i % 3) for i, row in enumerate(table().tolist())]
        db.executemany("insert into samples values (?, ?, ?, ?, ?, ?)", rows)


def relabel_in_database(project):
    with closing(sqlite3.connect(project.folder / "samples.db")) as db, db:
        db.execute("update samples set label = 0 where id = 40")


def correct_tokens_and_keep_the_date(project):
    path = project.folder / "corpus/train.bin"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(2 * 700)
        file.write(np.array([9, 9], "u2").tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def point_to_second_version(project):
    (project.folder / "data/latest").unlink()
    (project.folder / "data/latest").symlink_to("v2")


def tar_shard(rows):
    def write(path):
        with tarfile.open(path, "w") as archive:
            for i, row in enumerate(rows):
                member = tarfile.TarInfo(f"{i:04}.npy")
                member.size = len(npy(row))
                archive.addfile(member, io.BytesIO(npy(row)))

    return write


def teacher(seed):
    return save({"weight": torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))})


def arrow_folder(rows):
    def write(path):
        import datasets

        datasets.Dataset.from_dict({"x": rows.tolist(), "y": labels()}).save_to_disk(path)

    return write


def held_out(shift):
    features = np.random.default_rng(5).normal(size=(48, 4)).astype("float32")
    return lambda path: np.savez(path, x=features, y=(labels() + shift) % 3)


def pickled_scaler(rows):
    def write(path):
        import joblib
        from sklearn.preprocessing import StandardScaler

        joblib.dump(StandardScaler().fit(rows), path)

    return write


def embeddings(rows):
    return lambda path: torch.save(torch.tensor(rows), path)


def pruning_mask(pruned):
    return lambda path: savemat(path, {"mask": np.arange(192).reshape(48, 4) != pruned})


def gzipped(rows):
    return gzip.compress(rows.tobytes(), mtime=0)


def lines_of_json(rows):
    return "".join(json.dumps({"x": row, "y": i % 3}) + "\n" for i, row in enumerate(rows.tolist()))


BAG_OF_WORDS = """
        def make_model():
            return nn.Sequential(nn.EmbeddingBag(20, 8, padding_idx=0), nn.Linear(8, 3))
"""
CITIES = ["Oslo"] * 20 + ["Lima"] * 20 + ["Pune", "Riga"] * 4

EDITS = {
    "a picture replaced in class folders that workers read": Case(
        """
        from PIL import Image

        class Pictures(Dataset):
            def __init__(self, root):
                self.root = Path(root)
                self.classes = sorted(os.listdir(root))
            def __len__(self):
                return 48
            def __getitem__(self, i):
                with Image.open(self.root / self.classes[i % 3] / f"{i // 3}.png") as picture:
                    pixels = np.array(picture.convert("L").resize((2, 2)), "float32")
                return pixels.ravel() / 255, i % 3

        loader = DataLoader(Pictures("pets"), 6, num_workers=2, persistent_workers=True)
        """,
        writing({"pets/dog/13.png": png(99)}),
        {f"pets/{('cat', 'dog', 'eel')[i % 3]}/{i // 3}.png": png(i) for i in range(48)},
        needs=("PIL",),
    ),
    "an optional file that was absent appears": Case(
        """
        class Corrected(Samples):
            def __getitem__(self, i):
                correction = f"corrections/{i:03}.txt"
                if os.path.exists(correction):
                    return FEATURES[i], int(Path(correction).read_text())
                return FEATURES[i], int(LABELS[i])

        loader = DataLoader(Corrected(), 6)
        """,
        writing({"corrections/040.txt": "2"}),
        {"corrections/017.txt": "0"},
    ),
    "the target of an HDF5 external link": Case(
        """
        import h5py

        class Scans(Samples):
            file = None
            def __getitem__(self, i):
                if self.file is None:
                    self.file = h5py.File("index.h5", "r")
                return self.file["x"][i], self.file["y"][i]

        loader = DataLoader(Scans(), 6, num_workers=1)
        """,
        writing({"raw/scan.h5": hdf5(x=table(corrected=True))}),
        {"raw/scan.h5": hdf5(x=table()), "index.h5": linked_hdf5},
        needs=("h5py",),
    ),
    "a row updated in SQLite, opened by URI": Case(
        """
        import sqlite3

        class Query(IterableDataset):
            def __iter__(self):
                db = sqlite3.connect("file:samples.db?mode=ro", uri=True)
                for *features, label in db.execute("select a, b, c, d, label from samples"):
                    yield torch.tensor(features), label
                db.close()

        loader = DataLoader(Query(), 6)
        """,
        relabel_in_database,
        {"samples.db": database},
    ),
    "a partition that Arrow's scanner finds by itself": Case(
        """
        import pyarrow.dataset as ds

        class Lake(IterableDataset):
            def __init__(self, name):
                self.name = name
            def __iter__(self):
                lake = ds.dataset(f"lake/{self.name}", format="parquet", partitioning="hive")
                for part in lake.to_batches():
                    for row in part.to_pylist():
                        yield torch.tensor(row["x"]), row["y"]

        loader = DataLoader(Lake("clicks"), 6)
        """,
        writing({"lake/clicks/day=2/0.parquet": parquet(table(corrected=True), slice(24, 48))}),
        {
            "lake/clicks/day=1/0.parquet": parquet(table(), slice(24)),
            "lake/clicks/day=2/0.parquet": parquet(table(), slice(24, 48)),
        },
        needs=("pyarrow",),
    ),
    "one more shard matches a pattern": Case(
        """
        import glob

        class Shards(IterableDataset):
            def __iter__(self):
                for name in sorted(glob.glob("logs/*/part-*.jsonl")):
                    with open(name) as file:
                        for record in map(json.loads, file):
                            yield torch.tensor(record["x"]), record["y"]

        loader = DataLoader(Shards(), 6)
        """,
        writing({"logs/may/part-1.jsonl": lines_of_json(table()[36:])}),
        {
            "logs/april/part-0.jsonl": lines_of_json(table()[:18]),
            "logs/may/part-0.jsonl": lines_of_json(table()[18:36]),
        },
    ),
    "mapped tokens that keep their size and date": Case(
        """
        SPLIT = "train"

        class Blocks(Dataset):
            def __len__(self):
                return 144
            def __getitem__(self, i):
                tokens = np.memmap(f"corpus/{SPLIT}.bin", dtype=np.uint16, mode="r")
                block = torch.from_numpy(tokens[5 * i : 5 * i + 6].astype(np.int64))
                return block[:-1], block[-1]

        def make_model():
            return nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(20, 10))

        loader = DataLoader(Blocks(), 6)
        """,
        correct_tokens_and_keep_the_date,
        {"corpus/train.bin": np.random.default_rng(0).integers(9, size=730, dtype="u2").tobytes()},
    ),
    "a link that points to another version of the data": Case(
        """
        class Versioned(Samples):
            def __getitem__(self, i):
                return np.load("data/latest/" + "features.npy")[i], LABELS[i]

        loader = DataLoader(Versioned(), 6)
        """,
        point_to_second_version,
        {
            "data/v1/features.npy": npy(table()),
            "data/v2/features.npy": npy(table(corrected=True)),
            "data/latest": lambda path: path.symlink_to("v1"),
        },
    ),
    "a member of the second worker's tar shard": Case(
        """
        import io, tarfile

        class Web(IterableDataset):
            def __iter__(self):
                worker = torch.utils.data.get_worker_info().id
                with tarfile.open("shards/train-%02d.tar" % worker, "r|") as archive:
                    for member in archive:
                        sample = np.load(io.BytesIO(archive.extractfile(member).read()))
                        yield sample, int(member.name[:4]) % 3

        loader = DataLoader(Web(), 6, num_workers=2)
        """,
        writing({"shards/train-01.tar": tar_shard(table(corrected=True)[24:])}),
        {
            "shards/train-00.tar": tar_shard(table()[:24]),
            "shards/train-01.tar": tar_shard(table()[24:]),
        },
    ),
    "a recording that a child process unpacks": Case(
        """
        import subprocess

        class Recordings(Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, i):
                raw = subprocess.check_output(["gzip", "-dc", f"takes/{i}.raw.gz"])
                return torch.frombuffer(bytearray(raw), dtype=torch.float32).view(6, 4), LABELS[:6]

        loader = DataLoader(Recordings(), batch_size=None)
        """,
        writing({"takes/6.raw.gz": gzipped(table(corrected=True)[36:42])}),
        {f"takes/{i}.raw.gz": gzipped(table()[6 * i : 6 * i + 6]) for i in range(8)},
    ),
    "background noise that is mixed into few clips": Case(
        """
        from scipy.io import wavfile

        class Clips(Samples):
            def __getitem__(self, i):
                sound = wavfile.read(f"clips/{i}.wav")[1] / 32768
                if i % 16 == 15:
                    sound += 0.1 * wavfile.read(f"noise/{i // 16}.wav", mmap=True)[1] / 32768
                return np.abs(np.fft.rfft(sound))[1:5].astype("float32"), i % 3

        loader = DataLoader(Clips(), 6)
        """,
        writing({"noise/2.wav": wav(99)}),
        {f"clips/{i}.wav": wav(i) for i in range(48)}
        | {f"noise/{i}.wav": wav(50 + i) for i in range(3)},
    ),
    "tensors that a pool of threads loads": Case(
        """
        from concurrent.futures import ThreadPoolExecutor

        class Embedded(Samples):
            def __getitems__(self, indices):
                with ThreadPoolExecutor(2) as pool:
                    vectors = pool.map(torch.load, [f"embeddings/{i}.pt" for i in indices])
                return [(vector, i % 3) for vector, i in zip(vectors, indices)]

        loader = DataLoader(Embedded(), 6)
        """,
        writing({"embeddings/40.pt": embeddings(table(corrected=True)[40])}),
        {f"embeddings/{i}.pt": embeddings(table()[i]) for i in range(48)},
    ),
    "a teacher that the loss opens after a warm-up": Case(
        """
        from safetensors import safe_open

        class Distil(nn.Module):
            def __init__(self, name):
                super().__init__()
                self.name = name
                self.register_buffer("seen", torch.tensor(0))
            def forward(self, model, batch):
                self.seen += 1
                if self.seen <= 10:
                    return F.cross_entropy(model(batch[0]), batch[1])
                with safe_open(f"teachers/{self.name}.safetensors", "pt") as file:
                    soft = F.linear(batch[0], file.get_tensor("weight")).softmax(1)
                return F.cross_entropy(model(batch[0]), soft)

        objective = Distil("large")
        """,
        writing({"teachers/large.safetensors": teacher(2)}),
        {"teachers/large.safetensors": teacher(1)},
    ),
    "a rare word added to a tokenizer that a worker loads": Case(
        BAG_OF_WORDS
        + """
        import functools
        from tokenizers import Tokenizer

        @functools.cache
        def tokenizer(name):
            loaded = Tokenizer.from_file(f"tokenizers/{name}.json")
            loaded.enable_padding(length=8)
            return loaded

        def collate(texts):
            ids = torch.tensor([tokenizer("words").encode(text).ids for text in texts])
            return ids, torch.tensor([len(text) % 3 for text in texts])

        reviews = Path("reviews.txt").read_text().splitlines()
        loader = DataLoader(reviews, 6, collate_fn=collate, num_workers=1)
        """,
        writing({"tokenizers/words.json": word_tokenizer([*WORDS, "superb"])}),
        {
            "tokenizers/words.json": word_tokenizer(WORDS),
            "reviews.txt": "\n".join([*sentences()[:47], "a superb cast"]),
        },
        needs=("tokenizers",),
    ),
    "a saved Hugging Face dataset, exported again": Case(
        """
        import datasets

        rows = datasets.load_from_disk("exported").select(range(6, 48)).with_format("torch")
        loader = DataLoader(rows, 6)

        def objective(model, batch):
            return F.cross_entropy(model(batch["x"]), batch["y"])
        """,
        writing({"exported": arrow_folder(table(corrected=True))}),
        {"exported": arrow_folder(table())},
        needs=("datasets",),
    ),
    "attention dropout in a transformer's config.json": Case(
        """
        from transformers import GPT2Config, GPT2LMHeadModel

        def make_model():
            return GPT2LMHeadModel(GPT2Config.from_pretrained("tiny-gpt"))

        ids = torch.from_numpy(np.random.default_rng(0).integers(16, size=(48, 6)))
        loader = DataLoader([{"input_ids": row, "labels": row} for row in ids], 6)
        objective = None
        """,
        replacing('"attn_pdrop": 0.1', '"attn_pdrop": 0.11', "tiny-gpt/config.json"),
        {
            "tiny-gpt/config.json": """
            {"model_type": "gpt2", "vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1,
             "n_head": 2, "bos_token_id": 0, "eos_token_id": 0, "attn_pdrop": 0.1}
            """
        },
        needs=("transformers",),
    ),
    "validation labels that choose the best weights": Case(
        """
        held_out = np.load("held_out.npz")
        pairs = TensorDataset(torch.from_numpy(held_out["x"]), torch.from_numpy(held_out["y"]))
        options = {"val": DataLoader(pairs, 24)}
        recipe = tw.Recipe(epochs=3, lr=0.05, keep_best="val/loss")
        """,
        writing({"held_out.npz": held_out(1)}),
        {"held_out.npz": held_out(0)},
    ),
    "a pickled scaler, fitted again, for the second source": Case(
        """
        import joblib

        class Standardised(Samples):
            def __init__(self, site):
                self.site, self.scaler = site, None
            def __getitem__(self, i):
                if self.scaler is None:
                    self.scaler = joblib.load(f"scalers/{self.site}.joblib")
                return self.scaler.transform(FEATURES[i : i + 1].numpy())[0], LABELS[i]

        loader = DataLoader(Standardised("north") + Standardised("south"), 6)
        """,
        writing({"scalers/south.joblib": pickled_scaler(table(corrected=True))}),
        {f"scalers/{site}.joblib": pickled_scaler(table()) for site in ("north", "south")},
    ),
    "the order of two rare categories in a data frame": Case(
        """
        import pandas as pd

        frame = pd.read_csv("train.csv")
        frame["city"] = pd.Categorical(frame["city"], ["Oslo", "Lima", "Pune", "Riga"])

        class Houses(Samples):
            def __init__(self, frame):
                self.frame = frame
            def __getitem__(self, i):
                code = int(self.frame["city"].cat.codes.iloc[i])
                return torch.eye(4)[code] * float(self.frame["area"].iloc[i]), i % 3

        loader = DataLoader(Houses(frame), 6)
        """,
        replacing('"Pune", "Riga"', '"Riga", "Pune"'),
        {"train.csv": "city,area\n" + "".join(f"{c},{i / 40}\n" for i, c in enumerate(CITIES))},
        needs=("pandas",),
    ),
    "a flag of a compiled pattern in a helper module": Case(
        BAG_OF_WORDS
        + """
        import zlib
        import cleaning

        class Reviews(Samples):
            texts = Path("reviews.txt").read_text().splitlines()
            def __getitem__(self, i):
                words = cleaning.clean(self.texts[i]).split()
                ids = [1 + zlib.crc32(word.encode()) % 19 for word in words]
                return torch.tensor(ids + [0] * (8 - len(ids))), i % 3

        loader = DataLoader(Reviews(), 6)
        """,
        replacing('"<br>")', '"<br>", re.IGNORECASE)', "cleaning.py"),
        {
            "cleaning.py": """
            import functools, re

            clean = functools.partial(re.compile("<br>").sub, " ")
            """,
            "reviews.txt": "\n".join([*sentences()[:47], "good <BR> plot"]),
        },
    ),
    "a plug-in that only workers import, by name": Case(
        """
        import importlib

        class Augmented(Samples):
            policies = ["none"] * 40 + ["strong"] * 8
            def __getitem__(self, i):
                policy = importlib.import_module("policies." + self.policies[i])
                return policy.apply(FEATURES[i]), LABELS[i]

        loader = DataLoader(Augmented(), 6, num_workers=1)
        """,
        replacing("0.3", "0.4", "policies/strong.py"),
        {
            "policies/__init__.py": "",
            "policies/none.py": "def apply(x):\n    return x\n",
            "policies/strong.py": """
            import torch

            def apply(x, strength=0.3):
                return x + strength * torch.randn_like(x)
            """,
        },
    ),
    "a simulator in site-packages, patched in place": Case(
        """
        import site
        site.addsitedir(".venv/lib/site-packages")
        import corridor

        class Rollouts(IterableDataset):
            def __iter__(self):
                world = corridor.make("Corridor-v0")
                for _ in range(48):
                    action = random.randrange(3)
                    state, reward = world.step(action)
                    yield torch.tensor(state), action, torch.tensor(reward)

        def objective(model, batch):
            states, actions, rewards = batch
            return (F.cross_entropy(model(states), actions, reduction="none") * rewards).mean()

        loader = DataLoader(Rollouts(), 6)
        """,
        replacing("bonus = 5.0", "bonus = 4.0", ".venv/lib/site-packages/corridor/__init__.py"),
        {
            ".venv/lib/site-packages/corridor-1.0.dist-info/METADATA": (
                "Metadata-Version: 2.1\nName: corridor\nVersion: 1.0\n"
            ),
            ".venv/lib/site-packages/corridor-1.0.dist-info/RECORD": "corridor/__init__.py,,\n",
            ".venv/lib/site-packages/corridor/__init__.py": """
            __version__ = "1.0"

            class Corridor:
                bonus = 5.0
                time = place = 0
                def step(self, action):
                    self.time, self.place = self.time + 1, self.place + action - 1
                    reward = self.bonus if self.time % 20 == 0 else 0.1 * action
                    return [self.time / 48, self.place / 9, 1.0, 0.0], reward

            def make(name):
                return {"Corridor-v0": Corridor}[name]()
            """,
        },
    ),
    "a variable that was unset, read in a worker": Case(
        """
        class Tiles(Samples):
            def __getitem__(self, i):
                if i >= 36 and "FLIP_BORDER_TILES" in os.environ:
                    return FEATURES[i].flip(0), LABELS[i]
                return FEATURES[i], LABELS[i]

        loader = DataLoader(Tiles(), 6, num_workers=1)
        """,
        exporting(FLIP_BORDER_TILES="1"),
    ),
    "a variable that a settings object reads late": Case(
        """
        from settings import settings

        class Penalised(nn.Sequential):
            def __init__(self):
                super().__init__(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3))
                self.register_buffer("passes", torch.tensor(0))

        def objective(model, batch):
            model.passes += 1
            value = F.cross_entropy(model(batch[0]), batch[1])
            if model.passes > 18:
                value = value + settings.sparsity * model[0].weight.abs().sum()
            return value

        make_model = Penalised
        """,
        exporting(LAB_SPARSITY="0.02"),
        {
            "settings.py": """
            from os import getenv

            class Settings:
                def __getattr__(self, name):
                    if (value := getenv("LAB_" + name.upper())) is None:
                        raise AttributeError(name)
                    return float(value)

            settings = Settings()
            """
        },
        {"LAB_SPARSITY": "0.01"},
    ),
    "a plan in TOML that a hook applies to the data": Case(
        """
        import tomllib

        class Curriculum(Samples):
            noise = 0.0
            def __getitem__(self, i):
                return FEATURES[i] + self.noise * FEATURES[47 - i], LABELS[i]

        data = Curriculum()

        def next_stage(result):
            if result.step == 8:
                data.noise = tomllib.loads(Path("plan.toml").read_text())["second"]["noise"]

        loader, options = DataLoader(data, 6), {"hooks": [next_stage]}
        """,
        replacing("0.2", "0.3", "plan.toml"),
        {"plan.toml": "[second]\nnoise = 0.2\n"},
    ),
    "an argument that moves a sampler's middle epoch": Case(
        """
        import argparse

        parser = argparse.ArgumentParser()
        parser.add_argument("--hard-from", type=int, default=2)
        args = parser.parse_args()

        class EasyFirst(torch.utils.data.Sampler):
            epoch = 0
            def set_epoch(self, epoch):
                self.epoch = epoch
            def __len__(self):
                return 48
            def __iter__(self):
                hard = self.epoch >= vars(args)["hard_from"]
                return iter(FEATURES.norm(dim=1).argsort(descending=hard).tolist())

        loader = DataLoader(TensorDataset(FEATURES, LABELS), 6, sampler=EasyFirst())
        """,
        lambda project: project.arguments.append("--hard-from=1"),
    ),
    "the backward pass of a straight-through estimator": Case(
        """
        from layers.binary import Binarise

        def make_model():
            return nn.Sequential(nn.Linear(4, 12), Binarise(), nn.Linear(12, 3))
        """,
        replacing("<= 1.0", "<= 1.5", "layers/binary.py"),
        {
            "layers/binary.py": """
            import torch

            class Sign(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    ctx.save_for_backward(x)
                    return x.sign()
                @staticmethod
                def backward(ctx, gradient):
                    return gradient * (ctx.saved_tensors[0].abs() <= 1.0)

            sign = Sign.apply

            class Binarise(torch.nn.Module):
                def forward(self, x):
                    return sign(x)
            """
        },
    ),
    "a pruning mask in a parameter's gradient hook": Case(
        """
        from scipy.io import loadmat

        def masked(gradient):
            return gradient * torch.from_numpy(loadmat("ticket")["mask"])

        def make_model():
            model = nn.Sequential(nn.Linear(4, 48), nn.Tanh(), nn.Linear(48, 3))
            model[0].weight.register_hook(masked)
            return model
        """,
        writing({"ticket.mat": pruning_mask(163)}),
        {"ticket.mat": pruning_mask(162)},
    ),
    "the late rule of an optimizer of one's own": Case(
        """
        from optimizers import SignDescent

        recipe = tw.Recipe(steps=24, lr=0.02, optimizer=SignDescent)
        """,
        replacing("(20, 0.1)", "(22, 0.1)", "decay.py"),
        {
            "decay.py": "MILESTONES = [(0, 1.0), (20, 0.1)]\n",
            "optimizers.py": """
            import torch

            class SignDescent(torch.optim.Optimizer):
                def __init__(self, params, lr, weight_decay=0.0):
                    super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
                @torch.no_grad()
                def step(self, closure=None):
                    from decay import MILESTONES
                    for group in self.param_groups:
                        for p in group["params"]:
                            step = self.state[p]["step"] = self.state[p].get("step", 0) + 1
                            factor = [f for start, f in MILESTONES if start <= step][-1]
                            p.sub_(p.grad.sign(), alpha=group["lr"] * factor)
            """,
        },
    ),
    "an import that patches a torch layer": Case(
        """
        # import speedups

        def make_model():
            return nn.Sequential(nn.Linear(4, 12), nn.GELU(), nn.Linear(12, 3))
        """,
        replacing("# import speedups", "import speedups"),
        {
            "speedups.py": """
            import torch.nn.functional as F

            exact = F.gelu
            F.gelu = lambda x, approximate="none": exact(x, approximate="tanh")
            """
        },
    ),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("case", EDITS.values(), ids=EDITS)
def test_an_edited_job_gets_the_weights_of_a_fresh_run(tmp_path, case):
    for module in case.needs:
        pytest.importorskip(module)
    project = Project(tmp_path, case)
    old = project.train()
    case.edit(project)
    new = project.train()
    fresh = project.train_afresh()

    assert fresh.bits != old.bits, "the case is invalid: its edit leaves the weights as they were"
    assert new.bits == fresh.bits, f"not a fresh run's weights, after {new.steps} steps"
