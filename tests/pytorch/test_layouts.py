import itertools

import pytest

from attntune.runtime.torch_layouts import TorchLayouts

torch = pytest.importorskip("torch", reason="needs PyTorch")


def seconds():
    return [
        torch.zeros(2, 3, 4),
        torch.zeros(2, 3, 5),
        torch.zeros(2, 3, 4, 1),
        torch.zeros(2, 3, 8)[..., :4],
        torch.zeros(2, 4, 3).transpose(1, 2),
        torch.zeros(2, 3, 4, dtype=torch.int32),
        torch.zeros(2, 3, 4, requires_grad=True),
    ]


@pytest.mark.parametrize("guards", [True, False])
def test_only_equal_layouts_are_equal_whatever_came_before(guards):
    layouts, first = TorchLayouts(torch), torch.zeros(7)
    if not guards:
        layouts._guard_type = None
    for (i, one), (j, other) in itertools.product(enumerate(seconds()), enumerate(seconds())):
        assert (layouts.of((first, one)) == layouts.of((first, other))) == (i == j)


def test_a_change_in_place_shows():
    layouts, tensors = TorchLayouts(torch), (torch.zeros(7), torch.zeros(4, 4))
    before = layouts.of(tensors)
    assert layouts.of(tensors) is before
    tensors[1].t_()
    assert layouts.of(tensors) != before


def test_the_need_of_a_gradient_counts_only_while_autograd_is_on():
    layouts, plain, learned = TorchLayouts(torch), torch.zeros(3), torch.zeros(3).requires_grad_()
    with torch.no_grad():
        assert layouts.of((learned,)) == layouts.of((plain,))
    assert layouts.of((learned,)) != layouts.of((plain,))
