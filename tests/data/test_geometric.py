"""PyTorch Geometric's datasets, loaders and `DynamicBatchSampler`."""

import warnings
from itertools import islice

import pytest
import torch
from support import graphs, loaders
from support.graphs import LOADERS, dynamic, loss, net
from support.loaders import built, fit
from support.ranks import on_ranks
from torch.testing import assert_close
from torch_geometric.data import Batch

import thalweg as tw

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from ToDense


@pytest.mark.many_cases
@pytest.mark.parametrize("name", [name for name in LOADERS if "shuffled" not in name])
def test_a_job_trains_like_a_plain_loop_and_only_once(name):
    loaders.assert_trains_like_a_plain_loop_and_only_once(net, loss, LOADERS[name])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "workers"), [("shuffled", 2), ("shuffled with num_steps", 0)])
def test_a_killed_run_with_dynamic_batches_of_random_sizes_resumes(name, workers):
    loaders.assert_resumes_with_the_same_bits(graphs, name, workers, killed_at=8)


@pytest.mark.parametrize("num_steps", [None, 3])
def test_shuffled_dynamic_batches_train_like_a_plain_loop_over_the_same_order(num_steps):
    def train():
        return dynamic(graphs.graphs(), shuffle=True, num_steps=num_steps)

    ordered = tw.data.ResumableLoader(train())
    first, second = ([batch for batch in ordered] for _ in range(2))  # noqa: C416  (it has no len)

    assert not torch.equal(first[0].x, second[0].x)
    assert all(batch.num_nodes <= 20 for batch in first + second)
    assert sum(map(len, first)) == graphs.COUNT if num_steps is None else len(first) == num_steps
    assert_close(fit(net, loss, train())[1], loaders.plain_loop(net, loss, first + second, 1))


@pytest.mark.parametrize("build", [graphs.InMemory, graphs.InFiles, graphs.in_database])
def test_an_edited_graph_on_the_disk_gives_a_new_run(build):
    dataset, edited = build(), graphs.graphs()
    first, _ = fit(net, loss, dynamic(dataset))
    edited[-1].x[0, 0] += 1
    if build is graphs.InMemory:
        dataset.save(edited, dataset.processed_paths[0])
    elif build is graphs.InFiles:
        torch.save(edited[-1].to_dict(), dataset.processed_paths[-1])
    else:
        dataset.db.cursor.execute(f"DELETE FROM {dataset.db.name}")
        dataset.db.multi_insert(range(graphs.COUNT), edited)

    second, weights = fit(net, loss, dynamic(build()))

    assert second.id != first.id
    assert_close(weights, loaders.plain_loop(net, loss, dynamic(edited)))


def test_a_sweep_over_slices_that_share_a_cache_finds_each_of_its_runs(capsys):
    def sweep(*rates):
        dataset, ids, steps = graphs.InMemory(), [], []
        assert dataset.num_features == 4  # which starts the cache
        for lr in rates:
            options = {"val": dynamic(dataset[8:10]), "hooks": [steps.append]}
            ids.append(fit(net, loss, dynamic(dataset[:8]), {"lr": lr}, **options)[0].id)
            tw.evaluate(built(net), loss, dynamic(dataset[10:]))
        return ids, steps

    ids, _ = sweep(0.1, 0.2)
    assert sweep(0.1, 0.2) == (ids, [])
    assert sweep(0.2) == (ids[1:], [])
    assert "changes during training" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["list", "heterogeneous"])
def test_accumulation_equals_one_large_batch(name):
    _, accumulated = fit(net, loss, LOADERS[name](3), {"accumulate": 2})
    assert_close(accumulated, loaders.plain_loop(net, loss, LOADERS[name](6)))


def test_accumulated_dynamic_batches_equal_their_union():
    train = LOADERS["dynamic"]()
    batches = [batch.to_data_list() for batch in train]
    joined = [Batch.from_data_list(a + b) for a, b in zip(batches[::2], batches[1::2], strict=True)]
    assert_close(fit(net, loss, train, {"accumulate": 2})[1], loaders.plain_loop(net, loss, joined))


def test_dynamic_batches_are_evaluated_like_one_batch():
    model, whole, data = built(net), Batch.from_data_list(graphs.graphs()), LOADERS["dynamic"]()
    run, _ = fit(net, loss, data, {"lr": 1e-12}, val=data)

    expected = pytest.approx(loss(model, whole).item())
    assert run.summary["val/loss"] == expected
    assert tw.evaluate(model, loss, data)["loss"] == expected
    assert_close(tw.predict(model, data), model(whole))


def test_a_schedule_needs_steps_if_the_sampler_has_no_length():
    train, schedule, steps = LOADERS["dynamic"](), {"schedule": "warmup_cosine"}, []
    with pytest.raises(ValueError, match=r"needs the run's length.*Recipe\(steps="):
        fit(net, loss, train, schedule)
    fit(net, loss, train, schedule | {"epochs": None, "steps": 7}, hooks=[steps.append])
    assert len(steps) == 7


@pytest.mark.parametrize(("num_steps", "notices"), [(3, 0), (9, 1)])
def test_a_length_that_the_epochs_do_not_have_is_mentioned_once(num_steps, notices, capsys):
    fit(net, loss, dynamic(graphs.graphs(), num_steps=num_steps))
    err = capsys.readouterr().err
    assert err.count("len() of the train loader") == notices
    assert err.count("has 4 batches, but len() of the train loader is 9") == notices


def test_an_empty_batch_is_named():
    with pytest.raises(IndexError, match="Batch 1 of epoch 1 has no samples"):
        fit(net, loss, dynamic(graphs.graphs(), 2, skip_too_big=True))


def test_a_late_epoch_starts_without_loading_the_graphs_of_earlier_ones():
    loaded = []
    train = dynamic(graphs.InMemory(lambda graph: loaded.append(1) or graph), shuffle=True)
    resumed = tw.data.ResumableLoader(train)
    resumed.load_state_dict(resumed.state_dict() | {"epoch": 50})
    (batch,) = islice(resumed, 1)
    assert len(loaded) == 2 * batch.num_graphs + 1  # the sampler stops at one that does not fit


@pytest.mark.slow
def test_two_ranks_match_one_except_where_they_warn():
    names = ["heterogeneous", "dense", "dynamic by edges, in files"]
    expected = [fit(net, loss, LOADERS[name]())[1] for name in names]
    # 72 nodes: each rank has a sixth of them.
    expected.append(fit(net, loss, LOADERS["random nodes"](6), {"accumulate": 2})[1])

    def work():
        options = {"name": "two", "devices": None}
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            trained = [fit(net, loss, LOADERS[n](), **options)[1] for n in (*names, "random nodes")]
        return trained, [str(warning.message) for warning in warned]

    (trained, warned), _ = on_ranks(2, work)
    assert_close(trained, expected)
    assert sum("the edges between the shares are left out" in text for text in warned) == 1
