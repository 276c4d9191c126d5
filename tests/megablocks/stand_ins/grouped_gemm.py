"""In torch, the one routine of `grouped_gemm` that MegaBlocks calls, and as strict about layout."""

from types import SimpleNamespace

import torch

calls = []


def _gmm(rows, matrices, sizes, trans_b=False):
    assert rows.is_contiguous() and matrices.is_contiguous()
    assert sizes.dtype == torch.int64 and len(sizes) == len(matrices)
    calls.append(len(rows))
    groups = zip(rows.split(sizes.tolist()), matrices.mT if trans_b else matrices, strict=True)
    return torch.cat([group @ matrix for group, matrix in groups])


ops = SimpleNamespace(gmm=_gmm)
backend = None
