"""Counts the calls with dropout that a reentrant checkpoint has yet to run a second time.

If attntune is removed between the two passes, PyTorch's kernel drops other weights in the second,
and the gradients are silently wrong. Other checkpoints need no count: they compare the saved
tensors, and raise by themselves.
"""

import torch

_pending = 0


def count_dropout_call() -> None:
    global _pending
    if torch.is_grad_enabled():
        if _pending and torch._C._current_graph_task_id() != -1:  # in a backward pass
            _pending -= 1
    # Unlike no_grad(), the forward method of an autograd function also turns forward mode off.
    elif not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        _pending += 1


def take_pending() -> int:
    """Returns the count, and resets it to 0."""
    global _pending
    pending, _pending = _pending, 0
    return pending
