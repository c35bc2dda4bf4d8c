"""Code that a library holds counts, and state that a library changes on its own does not."""

import contextlib
import functools
import io
import itertools
import linecache

import numpy as np
import pytest
import torch
from torch import nn

from thalweg.core.fingerprint import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
CELLS = itertools.count()


def digest(value, **options):
    return fingerprint(value, "value", **options).digest


DISPATCHING = """
class Holder:
    @functools.singledispatchmethod
    def apply(self, x):
        return x
    @apply.register
    def _(self, x: int):
        return x * N
"""
OPERATOR = """
@torch.library.custom_op("thalweg_test::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return x * {}
"""
SCRIPTED = """
def helper(x):
    return x * {helper}
class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = {attribute}
        self.drop = nn.Dropout({rate} / 10)
    def forward(self, x):
        return self.drop(helper(x)) * self.scale
class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()
    def forward(self, x):
        return self.inner(x)
    @torch.jit.export
    def other(self, x):
        return x * {method}
value = torch.jit.script(Outer())
"""
PLAIN = {"helper": 1, "attribute": 1, "rate": 1, "method": 1}
CONTEXT = "@contextlib.contextmanager\ndef context(k):\n    yield {}\n"
HIDDEN = {
    "singledispatch": "value = functools.singledispatch(abs)\nvalue.register(int, lambda x: N)",
    "library function registered": (
        "value = functools.singledispatch(lambda x: x)\nvalue.register(int, (abs, max)[N - 1])"
    ),
    "singledispatchmethod": DISPATCHING + "value = Holder()",
    "bound singledispatchmethod": DISPATCHING + "value = Holder().apply",
    "script": "@torch.jit.script\ndef value(x):\n    return x * N",
    "script's callee": (
        "def f(x):\n    return x * N\n@torch.jit.script\ndef value(x):\n    return f(x)"
    ),
    "script's Python": (
        "@torch.jit.ignore\ndef f(x):\n    return x * N\n"
        "@torch.jit.script\ndef value(x):\n    return f(x)"
    ),
    "traced constant": (
        "c = torch.ones(99); c[50] = N\nvalue = torch.jit.trace(lambda x: x * c, torch.ones(99))"
    ),
    **{f"scripted {part}": SCRIPTED.format(**PLAIN | {part: "N"}) for part in PLAIN},
    "scripted method alone": SCRIPTED.format(**PLAIN | {"attribute": "N"})
    + "value = value.forward",
    "vectorize": "value = np.vectorize(lambda x: x * N)",
    "frompyfunc": "value = np.frompyfunc(lambda x: x * N, 1, 1)",
    "contextmanager": CONTEXT.format("N") + "value = context",
    "context as decorator": CONTEXT.format("N") + "value = context(0)(lambda: 0)",
    "context's argument": CONTEXT.format("k") + "value = context(N)(lambda: 0)",
    "autocast": "value = torch.autocast('cpu', enabled=N == 1)(lambda: 0)",
    "compile": "value = torch.compile(lambda x: x * N)",
    "wrapped partial": "value = functools.update_wrapper(functools.partial(max, N), max)",
    "autograd function": (
        "class F(torch.autograd.Function):\n    backward = staticmethod(lambda _, g: g * N)\n"
        "value = F.apply"
    ),
    "custom op": OPERATOR.format("N") + "value = scale",
    "custom op's gradient": (
        OPERATOR.format(1) + "scale.register_autograd(lambda _, g: g * N)\nvalue = scale"
    ),
    "custom op by name": OPERATOR.format("N") + "value = lambda x: torch.ops.thalweg_test.scale(x)",
    "private function of a layer": "value = nn.Identity()\nvalue._activation = lambda x: x * N",
    "mask": "value = np.ma.array([1, 2], mask=[0, N - 1])",
}


@pytest.mark.parametrize("source", HIDDEN.values(), ids=HIDDEN)
def test_code_behind_a_library_counts(monkeypatch, source):
    def digest_with(number):
        text, name = source.replace("N", str(number)) + "\n", f"<cell {next(CELLS)}>"
        monkeypatch.setitem(linecache.cache, name, (0, None, text.splitlines(True), name))
        scope = {"__name__": "__main__", "torch": torch, "nn": nn, "np": np}
        scope |= {"functools": functools, "contextlib": contextlib}
        exec(compile(text, name, "exec"), scope)
        return digest(scope["value"])

    assert digest_with(1) == digest_with(1) != digest_with(2)


def test_a_method_put_into_a_librarys_class_counts(monkeypatch):
    before = digest(nn.Tanh())
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x)
    assert digest(nn.Tanh()) != before


def test_a_vectorized_function_is_the_same_after_a_call():
    function = np.vectorize(lambda x: x, otypes=[float])
    before = digest(function)
    function([1])
    assert digest(function) == before


def test_progress_bars_and_loggers_do_not_count(tmp_path):
    class Bar(pytest.importorskip("tqdm.auto").tqdm):
        pass

    writer = pytest.importorskip("torch.utils.tensorboard").SummaryWriter
    with Bar(total=2, file=io.StringIO()) as bar, writer(tmp_path / "a") as first:
        before = digest([bar, first])
        bar.update()
        with writer(tmp_path / "b") as second:
            assert digest([bar, second]) == before


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array"])
def test_a_sparse_matrix_is_the_same_once_it_is_sorted(kind):
    def made(last):
        arrays = np.array([1.0, 2, 3, last]), np.array([1, 0, 1, 1]), np.array([0, 3, 4])
        return getattr(pytest.importorskip("scipy.sparse"), kind)(arrays, shape=(2, 2))

    matrix = made(4)
    state, before = set(vars(matrix)), digest(matrix)
    assert (set(vars(matrix)), matrix.indices.tolist()) == (state, [1, 0, 1, 1])
    for tidy in (matrix.sort_indices, matrix.sum_duplicates):
        tidy()
        assert digest(matrix) == before != digest(made(5))


def test_a_tokenizer_is_the_same_after_a_call():
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))

    def made(word, **options):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: 0, "p": 1}, unk_token="p"))
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="p", **options
        )

    tokenizer = made("a")
    before = digest(tokenizer)
    tokenizer(["a"], padding="max_length", truncation=True, max_length=3)
    tokenizer.deprecation_warnings["told"] = True
    assert digest(tokenizer) == before
    assert len({before, digest(made("b")), digest(made("a", padding_side="left"))}) == 3


def test_the_first_graph_layer_of_a_process_is_like_the_second():
    layers = pytest.importorskip("torch_geometric.nn")

    def made():
        torch.manual_seed(0)
        return layers.SAGEConv(2, 2)

    assert digest(made()) == digest(made())


@pytest.fixture(params=["in memory", "on disk"])
def table(request, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": [f"row {i}" for i in range(1500)]})
    if request.param == "on disk":
        rows.save_to_disk(tmp_path / "rows", num_shards=2)
        return datasets.load_from_disk(tmp_path / "rows")
    return rows


def tokenize(row, extra=0):
    return {"ids": [len(row["text"]) + extra] * len(row["text"]), "odd": len(row["text"]) % 2 > 0}


@pytest.mark.parametrize("map_files", [False, True])
def test_a_mapped_table_is_the_same_however_it_was_made(table, map_files):
    made = [table.map(tokenize), table.map(tokenize), table.map(tokenize, keep_in_memory=True)]
    made.append(table.map(tokenize, new_fingerprint="random", writer_batch_size=7))
    assert len({digest(rows, map_files=map_files) for rows in made}) == 1


@pytest.mark.parametrize("map_files", [False, True])
def test_a_tables_content_order_and_format_count(table, map_files):
    def variants():
        yield from (table, table.with_format("torch"), table.rename_column("text", "other"))
        yield from (table.map(tokenize, fn_kwargs={"extra": extra}) for extra in (0, 1))
        yield from (table.shuffle(seed=seed) for seed in (0, 1))
        yield from (table.select(range(start, start + 5)) for start in (0, 1))
        yield from (table.with_transform(f) for f in (lambda rows: rows, lambda rows: {**rows}))

    first, second = ([digest(v, map_files=map_files) for v in variants()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_a_table_on_disk_lists_its_files(table):
    files = [entry["filename"] for entry in table.cache_files]
    assert fingerprint(table, "table", map_files=True).mapped == files


def test_a_stream_is_the_same_after_it_was_read(table):
    def stream(seed=0, extra=0):
        shuffled = table.to_iterable_dataset(num_shards=4).shuffle(seed=seed, buffer_size=16)
        return shuffled.map(tokenize, fn_kwargs={"extra": extra}).with_format("torch")

    read = stream()
    next(iter(read))
    assert digest(read) == digest(stream())
    assert len({digest(stream()), digest(stream(seed=1)), digest(stream(extra=1))}) == 3
