import numpy as np

from tests.support import parse


def amplifying():
    """Its first output is a small difference of two large products. The second is harmless."""
    gains = np.linspace(3000.1, 4000.7, 64, dtype=np.float32)
    return parse(
        """(float[64, 64] x) => (y, z) <float b = {7000.3}> {
        s = Mul(x, gains) t = Mul(s, b) p = Mul(x, near) y = Sub(t, p) u = Mul(x, b) z = Mul(u, b) }""",
        gains=gains,
        near=gains * np.float32(7000.31),
    )
