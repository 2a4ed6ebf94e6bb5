"""What is computed: a problem, its features, and the variant that a kernel is compiled for."""

from attntune.problem.features import (
    COMPILED,
    FEATURES,
    MASK_TENSORS,
    TENSOR_ARGUMENTS,
    Feature,
    TensorArgument,
)
from attntune.problem.problem import Problem
from attntune.problem.sizes import (
    MAX_DECODE_TOKENS,
    MAX_HEAD_DIM,
    MAX_LENGTH,
    MAX_ROW_BLOCKS,
    PAGE_SIZES,
    Shape,
    Sizes,
    Window,
    entry_sizes,
    has_latent_dims,
    length_class,
    size_class,
    why_not_wide_dims,
)
from attntune.problem.types import (
    ELEMENT_BYTES,
    Accumulate,
    Dtype,
    KvDtype,
    Op,
    Quantize,
    TensorDtype,
    bytes_of,
)
from attntune.problem.variant import Variant

__all__ = [
    "COMPILED",
    "ELEMENT_BYTES",
    "FEATURES",
    "MASK_TENSORS",
    "MAX_DECODE_TOKENS",
    "MAX_HEAD_DIM",
    "MAX_LENGTH",
    "MAX_ROW_BLOCKS",
    "PAGE_SIZES",
    "TENSOR_ARGUMENTS",
    "Accumulate",
    "Dtype",
    "Feature",
    "KvDtype",
    "Op",
    "Problem",
    "Quantize",
    "Shape",
    "Sizes",
    "TensorArgument",
    "TensorDtype",
    "Variant",
    "Window",
    "bytes_of",
    "entry_sizes",
    "has_latent_dims",
    "length_class",
    "size_class",
    "why_not_wide_dims",
]
