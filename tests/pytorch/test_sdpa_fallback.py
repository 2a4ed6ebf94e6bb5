"""The calls that the drop-in leaves to PyTorch get its results and its errors."""

import functools

import pytest

import attntune
from tests.support.pytorch import randn, torch, torch_device
from tests.support.sdpa import bound_before, calls, qkv, routing

pytestmark = pytest.mark.usefixtures(torch_device.__name__, calls.__name__)


def _under(context, function):
    with context:
        return function(*qkv())


def _counting_flops():
    from torch.utils.flop_counter import FlopCounterMode

    return FlopCounterMode(display=False)


def _only_math():
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)


def _dropping_all(function):
    """PyTorch gives zeros on the CPU, and its fused kernels raise."""
    try:
        return function(*qkv(), dropout_p=1.0)
    except RuntimeError as error:
        return torch.tensor(list(str(error).encode()))


NOT_OURS = {
    "torch.float32": lambda f: f(*qkv(dtype=torch.float32)),
    "head dim": lambda f: f(*[randn(1, 1, 8, 640)] * 3),
    "vmap": lambda f: torch.func.grad(lambda q: f(q, q, q).sum().float())(qkv()[0]),
    "negated views": lambda f: f(*qkv()[:2], torch._neg_view(qkv()[2])),
    "dispatch mode": lambda f: _under(_counting_flops(), f),
    "other back ends": lambda f: _under(_only_math(), f),
    "second derivative": lambda f: f(*[randn(3, 40, 64, grad=True)] * 3),
    "dropout must be": _dropping_all,
}


@pytest.fixture
def without_cudnn():
    """PyTorch 2.11 crashes if a call that cuDNN has refused is repeated."""
    backends = torch.nn.attention.SDPBackend
    others = [backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]
    with torch.nn.attention.sdpa_kernel(others):
        yield


@pytest.mark.parametrize("words", NOT_OURS)
def test_what_is_not_ours_goes_to_pytorch_and_the_log(words, calls, without_cudnn):
    def result(function):
        calls.forget()
        torch.manual_seed(0)
        return NOT_OURS[words](function)

    wanted = result(bound_before)
    assert_same = functools.partial(torch.testing.assert_close, expected=wanted, equal_nan=True)
    assert_same(result(attntune.scaled_dot_product_attention))
    calls.assert_left(words)
    with attntune.register_sdpa():
        assert_same(result(bound_before))
    calls.assert_left(words)


def test_a_direct_call_on_the_cpu_goes_to_pytorch_and_the_log(calls, monkeypatch):
    monkeypatch.setattr(routing.support, "KERNEL_DEVICE", "cuda")
    tensors = [x.cpu() for x in qkv()]
    assert torch.equal(attntune.scaled_dot_product_attention(*tensors), bound_before(*tensors))
    calls.assert_left("not on an NVIDIA GPU")


def _jagged(function):
    rows = torch.nested.nested_tensor([randn(5, 2, 64), randn(9, 2, 64)], layout=torch.jagged)
    return function(*[rows.transpose(1, 2)] * 3).values()


def _nested(function):
    rows = torch.nested.nested_tensor([randn(2, 5, 64), randn(2, 9, 64)])
    return function(rows, rows, rows).contiguous().to_padded_tensor(0)


def _bottom_right(function):
    from torch.nn.attention.bias import causal_lower_right

    return function(*qkv(20, 40, dtype=torch.float32), causal_lower_right(20, 40))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "use",
    [
        _jagged,
        _nested,
        _bottom_right,
        lambda f: torch.vmap(f)(*[randn(3, 2, 2, 40, 64)] * 3),
        lambda f: f(*[torch.ones(1, 2, 8, 64, device="meta")] * 3).new_ones(1, device="cpu"),
    ],
)
def test_other_kinds_of_tensors_get_pytorchs_result(use, calls):
    def result(function):
        torch.manual_seed(0)
        return use(function)

    wanted = result(bound_before)
    assert torch.equal(result(attntune.scaled_dot_product_attention), wanted)
    with attntune.register_sdpa():
        assert torch.equal(result(bound_before), wanted)
    assert not calls.ours


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (qkv(heads=4), {}),
        lambda: (qkv(heads=3), {"enable_gqa": True}),
        lambda: ([*qkv()[:2], qkv()[2].half()], {}),
        lambda: ([qkv()[0][..., :32], *qkv()[1:]], {}),
        lambda: ([qkv()[0], None, None], {}),
        lambda: (qkv(), {"is_causal": "yes"}),
        lambda: (qkv(), {"scale": [1.0]}),
    ],
)
def test_a_wrong_call_gets_pytorchs_error(arguments, without_cudnn):
    tensors, options = arguments()
    with pytest.raises((RuntimeError, TypeError)) as wanted:
        bound_before(*tensors, **options)
    with pytest.raises(wanted.type) as found, attntune.register_sdpa():
        attntune.scaled_dot_product_attention(*tensors, **options)
    assert str(found.value).replace(" (position 6)", "") == str(wanted.value)
