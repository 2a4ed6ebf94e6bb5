"""Our kernel for `aten::scaled_dot_product_attention`, in PyTorch's dispatcher.

Replacing the Python function would miss the modules that have imported it already, TorchScript, and
the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoder`, which call it from C++. It
would also break the tensor subclasses that recognize the function by its identity. In the
dispatcher, those subclasses, autocast, nested tensors and the CPU are all dealt with ahead of us.
"""

import functools
import threading
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch._C._dynamo import eval_frame

from attntune.errors import InputError
from attntune.integrations import support
from attntune.integrations.sdpa import checkpoints, routing

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_lock = threading.Lock()
_handles: set["Registration"] = set()
_libraries: list[Any] = []  # PyTorch removes a library's kernels when the last reference is gone


class Registration:
    """The kernels stay in PyTorch's place until every handle has been removed."""

    def __init__(self) -> None:
        with _lock:
            if not _handles:
                _register()
            _handles.add(self)

    def remove(self) -> None:
        with _lock:
            _handles.discard(self)
            if _libraries and not _handles:
                _libraries.clear()
                _OPERATOR._dispatch_cache.clear()
                config = torch.compiler.config
                config.cache_key_tag = config.cache_key_tag.partition(_TAG_START)[0]
                if checkpoints.take_pending():
                    raise InputError(
                        "attntune was removed before the backward pass of a checkpoint with "
                        "dropout, whose gradients would now be wrong. Call backward() while "
                        "register_sdpa() is still in effect."
                    )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:  # the block's own error is the one to report
            checkpoints.take_pending()
        self.remove()


def _register() -> None:
    device = support.KERNEL_DEVICE.upper()
    # Calls that skip autograd, as under inference_mode(), come to the second key.
    keys = (f"Autograd{device}", device)
    kernels = {key: _kernel(key, device) for key in keys}
    _libraries.append(torch.library.Library("aten", "IMPL"))
    for key, kernel in kernels.items():
        _libraries[0].impl(_OPERATOR, kernel, key)
    _OPERATOR._dispatch_cache.clear()  # or the compiler would go on tracing PyTorch's own


def _kernel(key: str, device: str) -> Callable[..., Any]:
    pytorch_kernel = torch.library.get_kernel(_OPERATOR, key).call_boxed
    # PyTorch's kernel does not read the call's keys, which cost a microsecond to bring to Python.
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    keys = keys.add(getattr(torch._C.DispatchKey, device))
    logged_types = routing.logged_types

    def kernel(*arguments: Any, **options: Any) -> Any:
        if arguments[0].dtype in logged_types:
            return pytorch_kernel(keys, *arguments, **options)
        out = routing.attend(*arguments, **options)
        if out is None:
            return pytorch_kernel(keys, *arguments, **options)
        if out.__class__ is not torch.Tensor:
            _tag_compiled_graphs()
        elif len(arguments) > 4 and arguments[4]:  # dropout_p
            checkpoints.count_dropout_call()
        return out

    # Dynamo would try to compile these frames when it has left their caller to run eagerly. This is
    # what torch.compiler.disable does, less its cost on each call.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


_TAG_START = "+attntune"


def _tag_compiled_graphs() -> None:
    """The compiler's cache on disk knows a graph by the call that it saw, not by who answered it.

    Without a tag, processes with and without attntune would load each other's graphs. The tag is
    set while tracing, as each thread has its own.
    """
    config = torch.compiler.config
    if _TAG_START not in config.cache_key_tag:
        config.cache_key_tag += _TAG_START + _operator_version()


@functools.cache
def _operator_version() -> str:
    return str(zlib.crc32(str(torch.ops.attntune.attention.default._schema).encode()))
