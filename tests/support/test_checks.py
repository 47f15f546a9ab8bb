import numpy as np
import pytest
import torch

from gmm_nig.support.checks import check_labels, labelled


@pytest.mark.parametrize(
    ("dtype", "ignore_index"),
    [(torch.uint8, 255), (torch.uint32, 255), (torch.int8, -1), (torch.int32, -100)],
)
def test_any_integer_type_works(dtype, ignore_index):
    labels = torch.tensor([0, 2, ignore_index]).to(dtype)
    checked = check_labels(labels, 3, ignore_index)
    assert checked.dtype == torch.int64
    assert checked.tolist() == [0, 2, ignore_index]
    assert labelled(labels, 3, ignore_index).tolist() == [True, True, False]


@pytest.mark.parametrize(("value", "ignore_index"), [(156, -100), (255, -1)])
def test_ignore_index_does_not_wrap_around_in_bytes(value, ignore_index):
    labels = torch.tensor([value], dtype=torch.uint8)
    assert labelled(labels, 256, ignore_index).item()
    with pytest.raises(ValueError, match=f"received {value}"):
        check_labels(labels, 3, ignore_index)


def test_mask_drops_ignored_and_out_of_range_labels():
    assert labelled(torch.tensor([-1, 0, 1, 2, 3]), 3, 1).tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("value", "hint"),
    [(131076, r"upper 16 bits.*here 4"), (-1, "ignore_index=-1;"), (3, "raise num_classes")],
)
def test_error_gives_range_value_and_remedy(value, hint):
    with pytest.raises(ValueError, match=f"from 0 to 2.*received {value}.*{hint}"):
        check_labels(torch.tensor([0, 1, value]), 3, -100)


@pytest.mark.parametrize("function", [check_labels, labelled])
@pytest.mark.parametrize(
    ("labels", "remedy"), [(torch.zeros(2), r"labels\.long"), (np.zeros(2, int), "as_tensor")]
)
def test_floats_and_arrays_are_refused(function, labels, remedy):
    with pytest.raises(ValueError, match=remedy):
        function(labels, 3, -100)


def test_no_labels_are_fine():
    assert check_labels(torch.zeros(0, dtype=torch.uint8), 3, -100).shape == (0,)
