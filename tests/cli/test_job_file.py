import copy
import itertools
import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thalweg as tw
from thalweg.cli import job_file
from thalweg.cli.job_file import JobError, assign, parse_override
from thalweg.cli.plan import plan_of
from thalweg.cli.sweep import experiments
from thalweg.cli.values import call_of
from thalweg.optim.schedules import WarmupCosine

# Its data function cannot give loaders, so a job that passes the checks fails in another way.
JOB = """
[model]
from = "torch.nn:Linear"
in_features = 2
out_features = 1

[data]
from = "os:getcwd"

[recipe]
steps = 4
"""

names = st.from_regex(r"[a-z_]{1,6}", fullmatch=True)
scalars = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
texts = st.text(st.characters(codec="utf-8", exclude_characters="\x7f"))
values = st.recursive(
    scalars | texts, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=6
)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {toml(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


def settings(*overrides, text=JOB):
    Path("job.toml").write_text(text, encoding="utf-8")
    found = experiments(job_file.read(Path("job.toml")), [*map(parse_override, overrides)])
    return [experiment.settings for experiment in found]


@given(st.lists(names, min_size=1, max_size=4), values)
def test_an_override_carries_any_toml_value(key, value):
    assert repr(parse_override(f"{'.'.join(key)}={toml(value)}")) == repr((tuple(key), value))


@given(st.text() | st.text("ab.=[]{},\"'#\n 1e-").map("a={}".format))
def test_an_override_is_read_or_refused_in_words(text):
    try:
        key, _ = parse_override(text)
    except JobError:
        return
    assert ".".join(key).split() == ".".join(map(str.strip, text.split("=")[0].split("."))).split()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (".5", 0.5),
        ("True", True),
        ("007", "007"),
        ("1 # best", "1 # best"),
        ("1,2", "1,2"),
        ("2024-01-01", "2024-01-01"),
        ("http://127.0.0.1/?a=b", "http://127.0.0.1/?a=b"),
        ("C:\\data", "C:\\data"),
    ],
)
def test_an_override_that_is_not_toml_loses_nothing(text, value):
    assert repr(parse_override(f"key={text}")[1]) == repr(value)


@given(
    st.dictionaries(names, values),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_file_reads_the_same_however_it_is_saved(table, encoding, newline):
    text = "".join(f"{name} = {toml(value)}{newline}" for name, value in table.items())
    Path("job.toml").write_bytes(text.encode(encoding))
    assert job_file.read(Path("job.toml")) == table


@given(st.lists(names, min_size=1, max_size=3), st.dictionaries(names, values), scalars)
def test_assigning_sets_one_key_in_a_copy(key, table, value):
    before = copy.deepcopy(table)
    found = changed = assign(table, tuple(key), value)
    for part in key:
        found = found[part]
    assert (found, table) == (value, before)
    assert changed | {key[0]: None} == before | {key[0]: None}


@given(
    st.sampled_from(
        [f"recipe.{name}" for name in tw.Recipe.__dataclass_fields__]
        + ["model", "loss", "data", "recipe", "name", "devices", "snapshots", "checkpoint_every"]
        + ["config", "hooks", "trackers", "trackers.tensorboard", "sweep", "model.from"]
        + ["checkpoints", "checkpoints.budget", "fork", "fork.step", "callbacks", "val_every"]
    ),
    st.lists(values.filter(lambda value: ":" not in toml(value)), min_size=5, max_size=5),
)
def test_any_value_at_any_key_is_taken_or_refused_in_words(key, tried):
    for value in tried:
        try:
            plans = [plan_of(found) for found in settings(f"{key}={toml(value)}")]
        except JobError:
            continue
        assert all(isinstance(plan.recipe, tw.Recipe) for plan in plans)


@given(st.lists(st.lists(st.integers(), min_size=1, max_size=3, unique=True), max_size=4))
def test_a_grid_is_the_product_of_its_axes(axes):
    grid = {"config": {f"k{number}": axis for number, axis in enumerate(axes)}} if axes else {}
    found = [tuple(e.settings.get("config", {}).values()) for e in experiments({"sweep": grid})]
    assert found == list(itertools.product(*axes))


def test_overrides_pin_and_extend_a_grid():
    text = JOB + '[sweep]\n"recipe.lr" = [1, 2]\nrecipe.clip = [3, 4]'
    found = settings("recipe={clip=5}", "sweep.recipe.seed=[6, 7]", text=text)
    assert [(s["recipe"]["lr"], s["recipe"]["clip"], s["recipe"]["seed"]) for s in found] == [
        (1, 5, 6),
        (1, 5, 7),
        (2, 5, 6),
        (2, 5, 7),
    ]


def test_entries_of_a_list_do_not_leak_into_each_other():
    text = f'loss = "a:b"\n{JOB}[[sweep]]\nrecipe = {{lr = 1}}\nloss.c = 2\n[[sweep]]\n'
    assert [(s["recipe"], s["loss"]) for s in settings(text=text)] == [
        ({"steps": 4, "lr": 1}, {"from": "a:b", "c": 2}),
        ({"steps": 4}, "a:b"),
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ('lr="3e-4"', {"lr": 3e-4}),
        ("steps=1e3", {"steps": 1000}),
        ("optimizer=AdamW", {}),
        ("optimizer=torch.optim:RMSprop", {"optimizer": torch.optim.RMSprop}),
        ('optimizer_args.eps="1e-6"', {"optimizer_args": {"eps": 1e-6}}),
        ('decay_groups="False"', {"decay_groups": False}),
        ("no_decay=head.*", {"no_decay": ["head.*"]}),
        ("clip=false", {}),
        ('clip={limit="2", by="value"}', {"clip": tw.Clip(2, by="value")}),
        ("spike_guard.factor=5", {"spike_guard": tw.SpikeGuard(factor=5)}),
        ("early_stopping=true", {"early_stopping": True}),
        ("early_stopping.patience=7", {"early_stopping": tw.EarlyStopping(patience=7)}),
        ('keep_best={metric="f1", mode="max"}', {"keep_best": tw.Best("f1", "max")}),
        ("lars.clip=true", {"lars": tw.boost.Lars(clip=True)}),
        (
            "boost.grad_freeze.plans=4",
            {"boost": tw.boost.Boost(grad_freeze=tw.boost.Freeze(plans=4))},
        ),
        (
            'precision={allow=["torch.nn:Linear"], dtype="bfloat16"}',
            {"precision": tw.amp.Precision(allow=[torch.nn.Linear], dtype="bfloat16")},
        ),
        (
            "schedule={peak=1, warmup_steps=2, decay_steps=3}",
            {"schedule": WarmupCosine(peak=1, warmup_steps=2, decay_steps=3)},
        ),
        ("schedule=math:cos", {"schedule": math.cos}),
        ('ema="0.99"', {"ema": 0.99}),
        ("ema=false", {}),
        ("skip_steps=false", {}),
        ("activation_checkpointing=false", {}),
        ("optimizer=torch.optim:Muon", {"optimizer": torch.optim.Muon}),
        ("activation_checkpointing=blocks.*", {"activation_checkpointing": ["blocks.*"]}),
        (
            'groups=[{patterns="a.*",lr="1e-4"}, {patterns=["b","c"], optimizer="SGD", start=1e2}]',
            {"groups": [tw.Group("a.*", lr=1e-4), tw.Group("b", "c", optimizer="sgd", start=100)]},
        ),
    ],
)
def test_a_recipe_is_the_one_that_python_would_make(override, expected):
    (found,) = settings(f"recipe.{override}")
    assert plan_of(found).recipe == tw.Recipe(**{"steps": 4} | expected)


def test_a_quoted_false_does_not_switch_an_optimizers_option_on():
    (found,) = settings('recipe={optimizer="torch.optim:Adam", optimizer_args={amsgrad="false"}}')
    assert plan_of(found).recipe.optimizer_args["amsgrad"] is False


def test_a_name_is_the_same_in_either_unicode_form():
    (found,) = settings("name=e\u0301te\u0301")
    assert plan_of(found).options["name"] == "\xe9t\xe9"


def test_a_quoted_number_is_read_by_annotation_or_default_and_else_pointed_out():
    (found,) = settings('model.in_features="2"', 'data={from="textwrap:wrap", width="3", text="a"}')
    assert plan_of(found).model().in_features == 2
    assert plan_of(found).data() == ["a"]
    (found,) = settings('data={from="textwrap:shorten", width="3", text="a"}')
    with pytest.raises(TypeError, match="got width='3' as text"):
        plan_of(found).data()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("recipe.epocs=1", ["recipe.epocs:", "mean 'epochs'"]),
        ("recpie.lr=1", ["recpie:", "mean 'recipe'"]),
        ("lr=1", ["mean 'recipe.lr'"]),
        ("recipe.root=x", ["recipe.root:", "above"]),
        ("recipe.lr=fast", ["recipe.lr:", "a number, got 'fast'"]),
        ("recipe.lr=true", ["recipe.lr:", "a number"]),
        ("recipe.lr=-1", ["recipe.lr:", "-1"]),
        ("recipe.lr=", ["key=value"]),
        ("recipe.steps=2.5", ["recipe.steps:", "whole number"]),
        ("recipe.weight_decay=false", ["recipe.weight_decay:"]),
        ("recipe.optimizer=adamww", ["recipe.optimizer:", "mean 'adamw'"]),
        ("recipe.optimizer=\uff53\uff47\uff44", ["recipe.optimizer:", "mean 'sgd'"]),
        ("recipe.optimizer_args.epss=1", ["recipe.optimizer_args:", "mean 'eps'"]),
        ("recipe.early_stopping.patients=1", ["early_stopping.patients:", "mean 'patience'"]),
        ("recipe.clip.by=value", ["recipe.clip.limit:", "missing"]),
        ("recipe.no_decay=[a]", ["recipe.no_decay:", "quotes"]),
        ("recipe.groups=[{lr=1}]", ["recipe.groups", "patterns"]),
        ('recipe.groups=[{patterns="*", strat=1}]', ["recipe.groups", "strat:", "mean 'start'"]),
        ('recipe.groups=[{patterns="*", lr=-1}]', ["recipe.groups", "-1"]),
        ("recipe.groups.0.lr=1", ["recipe.groups"]),
        ("recipe.schedule_args.warmup=1", ["recipe.schedule_args:", "warmup"]),
        ("recipe.ema=99", ["recipe.ema:", "99"]),
        ("recipe.val_every=2", ["recipe.val_every:", "above"]),
        ("val_every=0", ["val_every:", "0"]),
        ("callbacks=absent.py:Mine", ["callbacks:", "absent.py does not exist"]),
        ("loss.critic=absent.py:loss", ["loss.critic:", "absent.py does not exist"]),
        ("model.in_feature=1", ["model.in_feature:", "mean 'in_features'"]),
        ("model.bias=maybe", ["model.bias:", "true or false"]),
        ("model.from=torch.nn:Liner", ["model.from:", "mean 'Linear'"]),
        ("model=absent.module:net", ["model:", "no module 'absent.module'"]),
        ("model=absent.py:net", ["model:", "absent.py does not exist"]),
        ("model=net", ["model:", "file.py:function"]),
        ("loss=l2_los", ["loss:", "mean 'l2_loss'"]),
        ("loss=os:getcwd", ["loss:", "(model, batch)"]),
        ("checkpoint_every=soon", ["checkpoint_every:", "10min"]),
        ("hang_timeout=soon", ["hang_timeout:", "10min"]),
        ("snapshots.budget=lots", ["snapshots.budget:", "2GB"]),
        ("config.model=1", ["config.model:"]),
        ("trackers.mlfow.uri=x", ["trackers.mlfow:", "mean 'mlflow'"]),
        ("trackers.mlflow.url=x", ["trackers.mlflow.url:", "mean 'uri'"]),
        ("sweep.recipe.lr=1", ["sweep.recipe.lr:", "list"]),
        ("sweep.recipe.lr=[1, -1]", ["recipe.lr:", "experiment recipe.lr=-1"]),
        ("name=fine", ["data:", "DataLoader", "Got str"]),
    ],
)
def test_a_mistake_gets_one_line_with_the_file_and_the_key(here, override, words):
    Path("job.toml").write_text(JOB)
    (line,) = here("train", "job.toml", override, code=1).err.splitlines()
    assert line.startswith("thalweg: job.toml: ")
    assert [word for word in words if word not in line] == []
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (b"#" * 1_000_001, "1,000,000 bytes"),
        (b"[sweep]\n" + b"".join(b"k%d = [0, 1]\n" % n for n in range(500)), "limit is 1,000"),
        (b"[[sweep]]\n" * 1001, "1,001 experiments"),
        (b"a." * 400_000 + b"a = 1", "16 deep"),
        (b"a = " + b"[" * 100_000, "16 deep"),
        (b"a = " + b"1" * 5000, "digits"),
        ('\nname = "été"'.encode("cp1252"), "Line 2 is not UTF-8"),
        (b'root = "C:\\data"', "single quotes"),
        (b"progress = False\n", "lower case"),
        ('name =\xa0"a"'.encode(), "no-break space"),
        (b"```toml\n", "code fence"),
        (b"", "missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_beyond_a_limit_or_no_toml_is_refused(here, content, word):
    Path("job.toml").write_bytes(content)
    (line,) = here("train", "job.toml", code=1).err.splitlines()
    assert line.startswith("thalweg: job.toml: ")
    assert word in line


def optional(
    flag: bool | None = None, share: "float | None" = None, bias=True, size=8, pad: int | str = 0
):
    pass


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [("flag", "false", False), ("share", "3e-1", 0.3), ("size", "16", 16), ("pad", "same", "same")],
)
def test_text_is_read_as_its_parameter_asks(monkeypatch, name, given, expected):
    monkeypatch.setattr("thalweg.cli.values.resolve", lambda reference, key: optional)
    call = call_of({"from": "code.py:optional", name: given}, "model")
    assert repr(call.arguments[name]) == repr(expected)


@pytest.mark.parametrize(("name", "given"), [("bias", "no"), ("size", "big"), ("flag", "off?")])
def test_text_that_does_not_fit_its_parameter_is_refused(monkeypatch, name, given):
    monkeypatch.setattr("thalweg.cli.values.resolve", lambda reference, key: optional)
    with pytest.raises(JobError, match=f"model.{name}: It must be"):
        call_of({"from": "code.py:optional", name: given}, "model")


def test_an_axis_that_an_override_would_replace_is_refused():
    overrides = [*map(parse_override, ["model=net.py:net", "sweep.model.width=[1, 2]"])]
    with pytest.raises(JobError, match="would replace this axis"):
        experiments({}, overrides)


def test_a_name_that_looks_hexadecimal_stays_text():
    assert parse_override("name=0x10") == (("name",), "0x10")
