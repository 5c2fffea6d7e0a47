import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from conformal_torch.core.inputs import as_device, as_tensor, refuse_rows, row_thresholds

VALUES = np.array([[0, 1, 2], [3, 4, 5]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        *(VALUES.astype(dtype) for dtype in ("u1", "u2", "u8", "i1", "f2", ">f4", np.longdouble, object)),
        VALUES[::-1, ::-1].copy()[::-1, ::-1],
        np.asfortranarray(VALUES),
        np.broadcast_to(VALUES, (2, 3)),
        VALUES.tolist(),
        torch.tensor(VALUES, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor(VALUES).to(torch.float8_e4m3fn),
    ],
)
def test_any_real_array_becomes_a_tensor_that_can_do_arithmetic(values):
    tensor = as_tensor(values, "preds")
    assert (tensor + tensor).tolist() == (2 * VALUES).tolist() and not tensor.requires_grad


@pytest.mark.parametrize(
    "values",
    [
        None,
        ["1"],
        [[1], [1, 2]],
        [1, None],
        {"a": 1},
        np.array([1j]),
        torch.tensor([1j]),
        np.ma.masked_equal(VALUES, 1),
    ],
)
def test_anything_else_is_refused_by_name(values):
    with pytest.raises(ValueError, match=r"^preds "):
        as_tensor(values, "preds")


def test_bad_rows_are_counted_and_the_first_is_named():
    with pytest.raises(ValueError, match=r"^NaN in 2 of 3 rows, first in row 1; drop them$"):
        refuse_rows(torch.tensor([[0, 0], [1, 1], [0, 1]]).bool(), "NaN", "drop them")


def test_thresholds_are_one_number_or_one_a_row():
    cpu = torch.device("cpu")
    assert row_thresholds(0.1, 2, cpu).tolist() == [0.1, 0.1]
    for bad in ([1, 2, 3], float("nan")):
        with pytest.raises(ValueError, match="threshold"):
            row_thresholds(bad, 2, cpu)


@pytest.mark.parametrize(("values", "message"), [(csr_array(VALUES), "call toarray"), ([1.0, None], "NaN.*holds None")])
def test_sparse_matrices_and_gaps_get_their_remedy(values, message):
    with pytest.raises(ValueError, match=message):
        as_tensor(values, "features")


def test_what_is_learned_stays_on_the_cpu_for_a_device_without_float64():
    assert (as_device("mps"), as_device("cuda:1")) == (torch.device("cpu"), torch.device("cuda", 1))
