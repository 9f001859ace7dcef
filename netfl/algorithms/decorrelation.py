"""FedDecorr's term, at the scale of its authors' code: Shi, Liang, Zhang, Tan and Bai, ICLR 2023."""

from torch import Tensor

EPSILON = 1e-8


def correlation(features: Tensor, mask: Tensor) -> Tensor:
    """`[clients, 1]`: the mean squared off-diagonal entry of Z^T Z, over the batch size. Z has standardised columns."""
    mask, width = mask[..., None], features.shape[2]
    count = mask.sum(1, keepdim=True)
    centred = (features - (features * mask).sum(1, keepdim=True) / count) * mask
    z = centred / (centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1) + EPSILON).sqrt()
    gram = z @ z.mT if z.shape[1] < width else z.mT @ z  # the two have the same norm
    off_diagonal = gram.square().sum((1, 2)) - z.square().sum(1).square().sum(1)
    return off_diagonal[:, None] / (max(width * (width - 1), 1) * count[:, 0])
