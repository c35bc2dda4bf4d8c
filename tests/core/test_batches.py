import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from thalweg.core.batches import clone, cpu_copy, rows_of, sample_count

IMAGES = [torch.ones(3, 4 + i, 5) for i in range(4)]
ROWS = torch.ones(5, 2)


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ((ROWS, ROWS), 5),
        ((ROWS, torch.ones(7)), 5),
        ({"x": ROWS, "text": list("abcde"), "scale": torch.tensor(2.0)}, 5),
        (([ROWS, ROWS], ROWS), 5),
        (([ROWS, ROWS], [ROWS, ROWS]), 5),
        (({"ids": ROWS}, {"ids": ROWS}), 5),
        ((np.ones(5), "text"), 5),
        (["a", "b"], 2),
        ((IMAGES, torch.ones(4)), 4),
        ((IMAGES, [0, 1, 2, 3]), 4),
        ((IMAGES, IMAGES), 4),
        ((IMAGES[:1], IMAGES[:1]), 1),
        ((IMAGES, [{"boxes": torch.ones(n, 4)} for n in range(4)]), 4),
        ([(image, 0) for image in IMAGES], 4),
        ([(ROWS, torch.ones(5))] * 2, 2),
        ([{"image": image, "label": torch.tensor(0)} for image in IMAGES], 4),
        (pack_sequence([ROWS, ROWS[:3]]), 2),
        ((ROWS, pack_sequence([ROWS, ROWS[:3]])), 2),
        ({"x": ROWS, "num_graphs": 2}, 2),
        (object(), None),
    ],
)
def test_samples_are_counted(batch, count):
    assert sample_count(batch) == count


def test_a_list_of_images_is_cut_between_its_images():
    images, labels = rows_of((IMAGES, torch.arange(4)), slice(1, 3))
    assert [image.shape[1] for image in images] == [5, 6]
    assert labels.tolist() == [1, 2]


def test_packed_sequences_are_not_cut():
    assert rows_of((pack_sequence([ROWS, ROWS]), torch.ones(2)), slice(1)) is None


@pytest.mark.parametrize("copy", [clone, cpu_copy])
def test_a_copy_of_packed_sequences_can_be_changed_in_place(copy):
    packed = pack_sequence([ROWS[:3], ROWS], enforce_sorted=False)
    (copied,) = copy((packed,))
    assert all(map(torch.equal, copied, packed))
    copied.data.zero_()
    assert packed.data.eq(1).all()
