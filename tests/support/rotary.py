"""Rotary embeddings in NumPy."""

import numpy as np


def rotary_tables(positions, angles, dtype):
    turns = np.random.default_rng(5).uniform(0, 2 * np.pi, (positions, angles))
    return np.cos(turns).astype(dtype), np.sin(turns).astype(dtype)


def rotated(x, cos, sin, positions, interleaved):
    """`x` is `[tokens, heads, dim]`. A pair of columns is a complex number, and is turned."""
    angles = cos.shape[1]
    real = slice(0, 2 * angles, 2) if interleaved else slice(angles)
    imaginary = slice(1, 2 * angles, 2) if interleaved else slice(angles, 2 * angles)
    result = x.astype(np.float64)
    turn = cos.astype(np.float64)[positions, None] + 1j * sin.astype(np.float64)[positions, None]
    turned = (result[..., real] + 1j * result[..., imaginary]) * turn
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.astype(np.float32).astype(x.dtype)
