"""The digests of batches, and the file that holds those of steps."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from thalweg.data.observation import UNKNOWN, batch_digest
from thalweg.runs.step_digests import DigestWriter, StepDigests, read_digests


@dataclass
class Fields:
    values: object


class Plain:
    def __init__(self, values):
        self.values = values


FORMS = {
    "tensor": torch.tensor,
    "bfloat16": lambda rows: torch.tensor(rows, dtype=torch.bfloat16),
    "transposed": lambda rows: torch.tensor(rows).T,
    "conjugate": lambda rows: (torch.tensor(rows) * 1j).conj(),
    "sparse": lambda rows: torch.tensor(rows).to_sparse(),
    "nested": lambda rows: torch.nested.nested_tensor(rows, layout=torch.jagged),
    "packed": lambda rows: pack_sequence([*map(torch.tensor, rows)]),
    "array": np.array,
    "objects": lambda rows: np.array(rows, object),
    "lists": copy.deepcopy,
    "texts": lambda rows: [*map(str, rows)],
    "dict": lambda rows: {"x": torch.tensor(rows)},
    "set": lambda rows: set(enumerate(map(tuple, rows))),
    "dataclass": lambda rows: Fields(torch.tensor(rows)),
    "object": lambda rows: Plain([Plain(torch.tensor(rows))]),
}
ROWS = st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=2), min_size=1, max_size=3)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@given(ROWS, ROWS)
def test_two_batches_have_one_digest_only_if_they_have_the_same_values(form, first, second):
    digests = [batch_digest(form(rows)) for rows in (first, first, second)]
    assert digests[0] == digests[1] != UNKNOWN
    assert (digests[0] == digests[2]) == (first == second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.zeros(2, 3), torch.zeros(3, 2)),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
        (torch.zeros(2, 3).to_sparse(), torch.zeros(2, 4).to_sparse()),
        ([[1], [2, 3]], [[1, 2], [3]]),
        ({"x": 1, "y": 2}, {"y": 1, "x": 2}),
    ],
)
def test_the_same_bytes_in_another_arrangement_have_another_digest(first, second):
    assert batch_digest(first) != batch_digest(second)


@pytest.mark.parametrize("hidden", [torch.empty(2, device="meta"), (n for n in range(2))])
def test_a_batch_that_hides_a_value_has_no_digest(hidden):
    assert batch_digest([torch.ones(2), hidden]) == UNKNOWN


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(*[st.integers(0, 2**64 - 1)] * 3), max_size=6), st.data())
def test_a_file_of_digests_that_is_cut_anywhere_keeps_its_whole_rows(rows, data):
    writer = DigestWriter(path := Path("digests.bin"), 0)
    for row in rows:
        writer.append(StepDigests(*row))
    writer.close()
    os.truncate(path, cut := data.draw(st.integers(0, 24 * len(rows))))
    expected = [*map(list, rows[: cut // 24])] + [[0, 0, 0]] * 7
    assert read_digests(path, 1, 7).tolist() == expected[:7]

    DigestWriter(path, 7).close()  # as when the run resumes from a later checkpoint
    assert read_digests(path, 1, 7).tolist() == expected[:7]
