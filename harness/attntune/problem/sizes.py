"""The limits on sizes, and the classes of sizes that share a table entry or a choice of config."""

Window = tuple[int, int]
Shape = tuple[int, int, int, int]
# What changes between a program's calls: batch, seqlen, kv_len, and the tokens of a ragged batch.
Sizes = tuple[int, int, int, int | None]

MAX_HEAD_DIM = 256
MAX_WIDE_DIMS = (576, 512)  # of K and V, in the forward kernels for wider heads
MAX_DECODE_TOKENS = 16
PAGE_SIZES = tuple(1 << n for n in range(9))
# Kernels count rows in 32 bits, with room for masks and tiles that overhang.
MAX_LENGTH = 1 << 29
MAX_ROW_BLOCKS = 1 << 30


def length_class(length: int) -> int:
    """Lengths that the host knows only as hints count as the next power of two."""
    return length if length <= MAX_DECODE_TOKENS else 1 << (length - 1).bit_length()


def entry_sizes(sizes: Sizes, keys_are_hinted: bool) -> Sizes:
    """The sizes by which the table knows a problem. Hints are rounded up, and the rest is exact.

    A ragged decode in which all sequences have as many queries is known as the dense one.
    """
    batch, seqlen, kv_len, tokens = sizes
    if keys_are_hinted and seqlen <= MAX_DECODE_TOKENS and tokens == batch * seqlen:
        return (batch, seqlen, length_class(kv_len), None)
    if tokens is not None:
        return (batch, length_class(seqlen), length_class(kv_len), tokens)
    return (batch, seqlen, length_class(kv_len), None) if keys_are_hinted else sizes


def size_class(entry: Sizes) -> Sizes:
    """Untuned sizes share a config with all those that round up to the same.

    A dense length rounds to whole tiles, which keeps its number of waves on the GPU. A ragged
    batch's waves depend on lengths that the host never sees, so its classes can be wide.
    """
    batch, seqlen, kv_len, tokens = entry
    if tokens is not None:
        return (_leading_bits(batch), seqlen, kv_len, _leading_bits(tokens))
    return (batch, _whole_tiles(seqlen), _whole_tiles(kv_len), None)


def _leading_bits(number: int) -> int:
    """Rounded up to three significant bits, which gives four classes for each doubling."""
    dropped = max(number.bit_length() - 3, 0)
    return -(-number >> dropped) << dropped


def _whole_tiles(length: int) -> int:
    step = 1 if length <= MAX_DECODE_TOKENS else 16 if length <= 2048 else 64
    return -(-length // step) * step


def has_latent_dims(head_dim: int, value_dim: int) -> bool:
    """A call over a cache with such dims is latent attention, so its V must be a view of its K."""
    return head_dim > max(MAX_HEAD_DIM, value_dim)


def why_not_wide_dims(head_dim: int, value_dim: int) -> str | None:
    """For dims past MAX_HEAD_DIM: what a kernel takes, if it is not these."""
    dims = zip((head_dim, value_dim), MAX_WIDE_DIMS, strict=True)
    if all(dim % 32 == 0 and dim <= most for dim, most in dims):
        return None
    return (
        f"head dims over {MAX_HEAD_DIM} in steps of 32, up to {MAX_WIDE_DIMS[0]} for K and "
        f"{MAX_WIDE_DIMS[1]} for V, not {head_dim} and {value_dim}"
    )
