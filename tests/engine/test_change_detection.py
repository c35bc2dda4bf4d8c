import torch

from thalweg.engine.change_detection import Contents


def test_a_column_of_one_entry_is_put_back():
    column = torch.ones(1, 3)[:, 0]
    contents = Contents([column])
    column.zero_()
    contents.restore()
    assert column.tolist() == [1]
