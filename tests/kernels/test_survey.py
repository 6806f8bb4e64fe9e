import itertools

import pytest
import torch

from fusestep._kernels.cpu import survey
from fusestep._kernels.cpu.survey import Survey


@pytest.fixture(autouse=True, params=["in the object", "from _cdata"])
def _handles(request, monkeypatch):
    if request.param == "from _cdata":
        monkeypatch.setattr(survey, "_objects_hold_handles", lambda: False)


def test_facts_are_those_that_python_reports():
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    tensors = [
        torch.ones(()),
        torch.ones(0, 3),
        torch.nn.Parameter(torch.ones(5, 7).t()),
        torch.ones([2] * 9, dtype=torch.bfloat16)[1],
        torch.ones(10, dtype=torch.float64)[3::2],
        freed,
    ]
    assert [row[:3] for row in Survey(tensors).facts().tolist()] == [
        (t.data_ptr(), t.untyped_storage().nbytes(), t.storage_offset()) for t in tensors
    ]


def test_every_layout_has_its_own_hash():
    memory = torch.empty(64)
    tensors = [
        memory.view(dtype).as_strided(numbers[:rank], numbers[rank:])
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for rank in range(4)
        for numbers in itertools.product(range(4), repeat=2 * rank)
    ]
    assert len(set(Survey(tensors).facts()["layout"])) == len(tensors)


def test_it_follows_a_tensor_whose_contents_are_swapped():
    watched, other = torch.ones(3), torch.ones(2, 2)
    mine, expected = Survey([watched]), Survey([other]).facts()
    torch.utils.swap_tensors(watched, other)
    del other
    assert mine.facts() == expected
