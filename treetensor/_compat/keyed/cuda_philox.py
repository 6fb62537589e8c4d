"""Philox 4x64-10 as one CUDA kernel, where array operations would launch over 200.

torch compiles it at its first use, with the NVRTC that it ships.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.cuda.jiterator import _create_jit_fn

# torch finds the function's name by a pattern, which a ">" in the body could mislead.
SOURCE = """template <typename T> T treetensor_philox(T key0, T key1, T index, T run, T purpose) {
    unsigned long long k0 = key0, k1 = key1, a = index / 4 + 1, b = run, c = 0, d = purpose;
    const unsigned long long m1 = %dULL, m0 = %dULL, step0 = %dULL, step1 = %dULL;
    for (int i = 0; i != 10; i++) {
        unsigned long long new_a = __umul64hi(m1, c) ^ b ^ k0, new_c = __umul64hi(m0, a) ^ d ^ k1;
        b = m1 * c; d = m0 * a; a = new_a; c = new_c;
        k0 += step0; k1 += step1;
    }
    return (T)((index & 2) ? ((index & 1) ? d : c) : ((index & 1) ? b : a));
}"""


def cuda_philox(constants: Sequence[int], *arguments: Tensor) -> Tensor:
    """The word at each `index` of a run, for the int64 arguments of `SOURCE`, which broadcast."""
    return _create_jit_fn(SOURCE % tuple(constants))(*arguments)
