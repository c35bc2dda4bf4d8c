"""An ordinary script that is killed goes on from its checkpoint, and ends as if it never was."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from support.user_scripts import (
    CHECKPOINT_EVERY,
    LAST_CHECKPOINT,
    STEPS,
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
)


def stage_the_data_again(project):
    path = project.folder / "scratch/volumes.h5"
    shutil.copyfile(path, path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)


def rename_the_project(project):
    project.folder = project.folder.rename(project.folder.with_name("project-final"))


def tidy_the_model(project):
    replacing("hh", "hidden", "model.py")(project)
    replacing("import torch\n", '"""A small decoder."""\n\nimport torch\n', "model.py")(project)
    replacing("(self, ids):", "(self, ids: torch.Tensor) -> torch.Tensor:", "model.py")(project)


def lab_database(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("create table readings (features, label)")
        db.execute("create table progress (step, loss, time default current_timestamp)")
        rows = [(row.tobytes(), i % 3) for i, row in enumerate(table())]
        db.executemany("insert into readings values (?, ?)", rows)


CSV = "a,b,c,d,label\n" + "".join(
    ",".join(map(str, [*row, i % 3])) + "\n" for i, row in enumerate(table())
)
REVIEWS = "\n".join(sentences())

RESTARTS = {
    "pictures augmented in persistent workers, with previews saved among them": Case(
        """
        from PIL import Image, ImageEnhance, ImageOps

        class Folder(Dataset):
            def __init__(self, root):
                self.root = Path(root)
                self.paths = sorted(self.root.glob("class-*/*.png"))
            def __len__(self):
                return len(self.paths)
            def __getitem__(self, i):
                picture = Image.open(self.paths[i]).rotate(random.uniform(-20, 20))
                picture = ImageEnhance.Contrast(picture).enhance(np.random.uniform(0.7, 1.3))
                if torch.rand(()) < 0.5:
                    picture = ImageOps.mirror(picture)
                if i == 0:
                    picture.save(self.root / "preview.png")
                pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
                return pixels, int(self.paths[i].parent.name[-1])

        def make_model():
            layers = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
            return nn.Sequential(*layers, nn.Linear(36, 3))

        loader = DataLoader(Folder("photos"), 6, True, num_workers=2, persistent_workers=True)
        """,
        files={f"photos/class-{i % 3}/{i}.png": png(i) for i in range(48)},
        needs=("PIL",),
    ),
    "a competition's table, with a submission written beside it": Case(
        """
        import pandas as pd
        from sklearn.model_selection import StratifiedKFold
        from sklearn.preprocessing import StandardScaler

        class CFG:
            folder, fold, seed = Path("input"), 1, 42

        frame = pd.read_csv(CFG.folder / "train.csv")
        folds = StratifiedKFold(4, shuffle=True, random_state=CFG.seed).split(frame, frame.label)
        fitted, held = list(folds)[CFG.fold]
        scaler = StandardScaler().fit(frame.iloc[fitted, :4].values)

        class Table(Dataset):
            def __init__(self, frame, cfg=CFG):
                self.frame, self.cfg = frame.reset_index(drop=True), cfg
            def __len__(self):
                return len(self.frame)
            def __getitem__(self, i):
                row = self.frame.loc[i]
                return scaler.transform([row.values[:4]])[0].astype("float32"), int(row.label)

        weights = 1 + frame.label.values[fitted]
        sampler = torch.utils.data.WeightedRandomSampler(weights, 32)
        loader = DataLoader(Table(frame.iloc[fitted]), 4, sampler=sampler)
        options = {"val": DataLoader(Table(frame.iloc[held]), 12)}
        recipe = tw.Recipe(epochs=3, lr=0.02, schedule="warmup_cosine", keep_best="val/loss")
        """,
        files={"input/train.csv": CSV},
        after_fit="""
        guesses = tw.predict(run.model, options["val"]).argmax(1).numpy()
        pd.DataFrame({"label": guesses}).to_csv(CFG.folder / "submission.csv")
        """,
        needs=("pandas",),
    ),
    "a masked language model with a random collator": Case(
        """
        from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerFast
        from transformers import DataCollatorForLanguageModeling

        tokenizer = PreTrainedTokenizerFast(
            tokenizer_file="base/tokenizer.json", pad_token="[PAD]", mask_token="[MASK]"
        )

        class Lines(Samples):
            texts = Path("corpus.txt").read_text().splitlines()
            def __getitem__(self, i):
                return tokenizer(self.texts[i], truncation=True, max_length=5)

        def make_model():
            return BertForMaskedLM(BertConfig(
                vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1,
                num_attention_heads=2, intermediate_size=8, max_position_embeddings=8,
            ))

        collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
        loader, objective = DataLoader(Lines(), 6, shuffle=True, collate_fn=collator), None
        """,
        files={"base/tokenizer.json": word_tokenizer(WORDS), "corpus.txt": REVIEWS},
        after_fit="""
        run.model.save_pretrained("tuned")
        tokenizer.save_pretrained("tuned")
        """,
        needs=("transformers",),
    ),
    "Hugging Face tables that are filtered, split and cached at the first start": Case(
        """
        import datasets

        rows = datasets.Dataset.from_json("rows.jsonl").filter(lambda row: row["x"][0] < 9)
        parts = rows.train_test_split(test_size=8, seed=1)

        def jitter(batch):
            x = torch.tensor(batch["x"])
            return {"x": x + 0.05 * torch.randn_like(x), "y": batch["y"]}

        def objective(model, batch):
            return F.cross_entropy(model(batch["x"]), batch["y"])

        loader = DataLoader(parts["train"].with_transform(jitter), 5, shuffle=True)
        options = {"val": DataLoader(parts["test"].with_format("torch"), 8)}
        """,
        files={
            "rows.jsonl": "\n".join(
                json.dumps({"x": row, "y": i % 3}) for i, row in enumerate(table().tolist())
            )
        },
        needs=("datasets",),
    ),
    "an experiment object with TensorBoard, a log file and a stopwatch": Case(
        """
        import logging, time, uuid
        from torch.utils.tensorboard import SummaryWriter

        class Experiment:
            def __init__(self):
                self.writer = SummaryWriter(f"boards/{uuid.uuid4().hex}")
                self.log = logging.getLogger("experiment")
                self.log.addHandler(logging.FileHandler("train.log"))
                self.began, self.losses = time.time(), []
            def loss(self, model, batch):
                value = F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)
                self.losses.append(value.item())
                return value
            def report(self, result):
                self.writer.add_scalar("loss", np.mean(self.losses[-5:]), result.step)
                self.log.warning("step %d after %.3f s", result.step, time.time() - self.began)

        experiment = Experiment()
        objective, options = experiment.loss, {"hooks": [experiment.report]}
        """,
        after_fit="experiment.writer.close()",
        needs=("tensorboard",),
    ),
    "an archive unpacked to a new temporary folder at each start": Case(
        """
        import tempfile, zipfile

        os.makedirs("tmp", exist_ok=True)
        unpacked = tempfile.mkdtemp(dir="tmp")
        with zipfile.ZipFile("download.zip") as archive:
            archive.extractall(unpacked)

        class Unpacked(Dataset):
            def __init__(self, folder):
                self.paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
            def __len__(self):
                return len(self.paths)
            def __getitem__(self, i):
                return np.load(self.paths[i]), i % 3

        loader = DataLoader(Unpacked(unpacked), 6, shuffle=True)
        """,
        files={f"raw/{i:02}.npy": npy(row) for i, row in enumerate(table())}
        | {
            "download.zip": lambda path: shutil.make_archive(
                path.with_suffix(""), "zip", path.parent / "raw"
            )
        },
    ),
    "Q-learning with a replay buffer and a target network": Case(
        """
        import collections, copy

        class Replay(IterableDataset):
            def __init__(self):
                self.memory, self.place = collections.deque(maxlen=40), 0
            def __iter__(self):
                for _ in range(48):
                    action = random.randrange(3)
                    before, self.place = self.place, (self.place + action - 1) % 4
                    self.memory.append((before, action, float(self.place == 3), self.place))
                    yield random.choice(self.memory)

        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.online = nn.Sequential(nn.Embedding(4, 8), nn.ReLU(), nn.Linear(8, 3))
                self.target = copy.deepcopy(self.online).requires_grad_(False)
                self.updates = 0

        def objective(agent, batch):
            states, actions, rewards, following = batch
            agent.updates += 1
            if agent.updates % 5 == 0:
                agent.target.load_state_dict(agent.online.state_dict())
            goal = rewards.float() + 0.9 * agent.target(following).amax(1)
            return F.smooth_l1_loss(agent.online(states).gather(1, actions[:, None])[:, 0], goal)

        make_model, loader = Agent, DataLoader(Replay(), 6)
        """
    ),
    "sets of words and batches by length, under another hash seed": Case(
        """
        import collections

        STOP_WORDS = {"the", "a", "was", "of", "and"}
        texts = [line.split() for line in open("reviews.txt")]
        vocabulary = collections.defaultdict(lambda: len(vocabulary) + 1)
        for word in sorted({word for text in texts for word in text}):
            vocabulary[word]

        class ByLength:
            def __len__(self):
                return 8
            def __iter__(self):
                order = sorted(range(48), key=lambda i: len(texts[i]) + random.random())
                batches = [order[i : i + 6] for i in range(0, 48, 6)]
                random.shuffle(batches)
                return iter(batches)

        def collate(batch):
            ids = [[1] + [vocabulary[w] for w in text if w not in STOP_WORDS] for text in batch]
            padded = nn.utils.rnn.pad_sequence(list(map(torch.tensor, ids)), batch_first=True)
            return padded, torch.tensor([int("good" in text) for text in batch])

        def make_model():
            return nn.Sequential(nn.EmbeddingBag(16, 8, padding_idx=0), nn.Linear(8, 2))

        loader = DataLoader(texts, batch_sampler=ByLength(), collate_fn=collate)
        """,
        files={"reviews.txt": REVIEWS},
        resumes_in_new_interpreter=True,
    ),
    "a database that holds both the data and the log": Case(
        """
        import sqlite3

        db = sqlite3.connect("lab.db", isolation_level=None)
        db.execute("pragma synchronous = off")

        class Readings(Samples):
            def __getitem__(self, i):
                query = "select features, label from readings where rowid = ?"
                blob, label = db.execute(query, (i + 1,)).fetchone()
                return np.frombuffer(blob, "float32").copy(), label

        def record(result):
            row = result.step, result.loss
            db.execute("insert into progress (step, loss) values (?, ?)", row)

        loader, options = DataLoader(Readings(), 6, shuffle=True), {"hooks": [record]}
        """,
        files={"lab.db": lab_database},
    ),
    "clips in a memory cache, cropped by a generator of the module": Case(
        """
        import functools, wave

        rng = np.random.RandomState(7)

        @functools.lru_cache(maxsize=20)
        def waveform(name):
            with wave.open(name) as file:
                return np.frombuffer(file.readframes(96), "<i2").astype("float32") / 32768

        class Clips(Samples):
            def __getitem__(self, i):
                start = rng.randint(32)
                return waveform(f"audio/{i}.wav")[start : start + 64], i % 3

        class Listener(nn.Module):
            def __init__(self):
                super().__init__()
                self.window, self.head = None, nn.Linear(9, 3)
            def forward(self, sound):
                if self.window is None:
                    self.window = torch.hann_window(16)
                spectrum = torch.stft(sound, 16, window=self.window, return_complex=True)
                return self.head(spectrum.abs().mean(2))

        make_model, loader = Listener, DataLoader(Clips(), 6, shuffle=True)
        """,
        files={f"audio/{i}.wav": wav(i) for i in range(48)},
    ),
    "HDF5 in workers, copied to scratch again": Case(
        """
        import h5py

        class Volumes(Samples):
            def __getitem__(self, i):
                if not hasattr(self, "file"):
                    self.file = h5py.File("scratch/volumes.h5", "r")
                start = np.random.randint(5)
                return self.file["x"][i, start : start + 4], self.file["y"][i]

        loader = DataLoader(Volumes(), 6, shuffle=True, num_workers=2)
        """,
        stage_the_data_again,
        {"scratch/volumes.h5": hdf5(x=np.hstack([table(), table()[::-1]]), y=labels())},
        needs=("h5py",),
    ),
    "an endless stream of tokens, and a model file that is tidied": Case(
        """
        from model import Decoder

        class Windows(IterableDataset):
            def __iter__(self):
                tokens = np.memmap("train.bin", dtype=np.uint8, mode="r")
                while True:
                    start = int(torch.randint(len(tokens) - 7, ()))
                    yield torch.from_numpy(tokens[start : start + 7].astype(np.int64))

        def objective(model, ids):
            return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

        make_model, loader = Decoder, DataLoader(Windows(), 4)
        recipe = tw.Recipe(steps=24, lr=0.01, accumulate=2, clip=1.0, schedule="warmup_cosine")
        """,
        tidy_the_model,
        {
            "train.bin": np.random.default_rng(1).integers(16, size=500, dtype="u1").tobytes(),
            "model.py": """
            import torch
            from torch.nn.functional import scaled_dot_product_attention as attend

            class Decoder(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.embed, self.qkv = torch.nn.Embedding(16, 8), torch.nn.Linear(8, 24)
                def forward(self, ids):
                    hh = self.embed(ids)
                    hh = hh + attend(*self.qkv(hh).chunk(3, -1), dropout_p=0.1, is_causal=True)
                    return hh @ self.embed.weight.T
            """,
        },
    ),
    "a cluster job that is queued again under another id": Case(
        """
        import dataclasses

        @dataclasses.dataclass
        class Settings:
            mixup: float = float(os.environ["MIXUP"])
            job: str = os.environ["SLURM_JOB_ID"]

        settings = Settings()

        def objective(model, batch):
            x, y = batch
            share, other = np.random.beta(settings.mixup, settings.mixup), torch.randperm(len(x))
            logits = model(share * x + (1 - share) * x[other])
            return torch.lerp(F.cross_entropy(logits, y[other]), F.cross_entropy(logits, y), share)

        def heartbeat(result):
            node = os.environ["SLURMD_NODENAME"]
            Path(f"slurm-{settings.job}.status").write_text(f"{node}: step {result.step}")

        options = {"hooks": [heartbeat], "config": {"mixup": settings.mixup}}
        """,
        exporting(SLURM_JOB_ID="81377", SLURMD_NODENAME="node12"),
        environment={"MIXUP": "0.4", "SLURM_JOB_ID": "81204", "SLURMD_NODENAME": "node03"},
    ),
    "Parquet through a shuffle buffer, in a project that is renamed": Case(
        """
        import pyarrow.parquet as pq

        HERE = Path(__file__).resolve().parent

        class Shuffled(IterableDataset):
            def __init__(self, files):
                self.files = files
            def __iter__(self):
                held = []
                for file in random.sample(self.files, len(self.files)):
                    for row in pq.ParquetFile(file).read().to_pylist():
                        held.append((torch.tensor(row["x"]), row["y"]))
                        if len(held) > 10:
                            yield held.pop(random.randrange(len(held)))
                yield from held

        loader = DataLoader(Shuffled(sorted(HERE.glob("data/*.parquet"))), 6)
        """,
        rename_the_project,
        {f"data/{i}.parquet": parquet(table(), slice(i, None, 4)) for i in range(4)},
        needs=("pyarrow",),
    ),
    "a recurrent forecaster whose settings file logs more often": Case(
        """
        settings = json.loads(Path("settings.json").read_text())

        class Forecaster(nn.Module):
            def __init__(self):
                super().__init__()
                self.settings, self.state = settings, None
                self.rnn = nn.GRU(1, settings["width"], batch_first=True)
                self.head = nn.Linear(settings["width"], 1)
            def forward(self, series):
                outputs, state = self.rnn(series[..., None], self.state)
                self.state = state.detach()
                return self.head(outputs)[..., 0]

        def objective(model, batch):
            return F.mse_loss(model(batch[0][:, :-1]), batch[0][:, 1:])

        def log(result):
            if result.step % settings["log_every"] == 0:
                print(f"step {result.step}: {result.loss:.3f}")

        make_model, options = Forecaster, {"hooks": [log]}
        """,
        replacing('"log_every": 10', '"log_every": 2', "settings.json"),
        {"settings.json": '{"width": 6, "log_every": 10}'},
    ),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("case", RESTARTS.values(), ids=RESTARTS)
def test_a_killed_job_ends_with_the_bits_of_an_unbroken_one(tmp_path, case):
    for module in case.needs:
        pytest.importorskip(module)
    unbroken = Project(tmp_path / "unbroken", case).train()
    assert unbroken.steps == STEPS

    project = Project(tmp_path / "killed", case)
    project.train_until_killed()
    if case.edit:
        case.edit(project)
    resumed = project.train(new_interpreter=case.resumes_in_new_interpreter)
    # One interval may be made again, to see that the job is still the same.
    assert resumed.steps <= STEPS - LAST_CHECKPOINT + CHECKPOINT_EVERY, "the checkpoint was lost"
    assert resumed.bits == unbroken.bits, "it went on with other bits"

    third = project.train()
    assert third.steps == 0, "the finished job was trained again"
    assert third.bits == unbroken.bits


@pytest.mark.parametrize("case", RESTARTS.values(), ids=RESTARTS)
def test_a_job_killed_under_an_earlier_python_continues_under_this_one(tmp_path, request, case):
    if not (earlier := request.config.getoption("earlier_python")):
        pytest.skip("needs --earlier-python, which `make matrix` passes")
    project = Project(tmp_path / "killed", case)
    project.train_until_killed(earlier)
    resumed = project.train()

    (record,) = project.folder.glob("runs/*/run.json")
    first, second = (s["versions"]["python"] for s in json.loads(record.read_text())["starts"])
    assert first.split(".")[:2] != second.split(".")[:2]
    assert resumed.steps == STEPS - LAST_CHECKPOINT
    assert resumed.bits == Project(tmp_path / "unbroken", case).train().bits
    assert project.train().steps == 0
