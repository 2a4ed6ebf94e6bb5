"""`attntune.scaled_dot_product_attention` under `torch.compile`. Importing this loads Dynamo."""

from typing import Any

import torch

from attntune.integrations.sdpa import direct
from attntune.integrations.sdpa.routing import PLAIN

# Dynamo cannot trace the choice of a route. The tracers after it make that choice on fake tensors.
torch.compiler.allow_in_graph(direct.attend)


def attend(
    q: Any, k: Any, v: Any, mask: Any, dropout: Any, causal: Any, scale: Any, grouped: Any
) -> Any:
    if all(type(x) in PLAIN for x in (q, k, v, q if mask is None else mask)):
        return direct.attend(q, k, v, mask, dropout, causal, scale, grouped)
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped
    )
