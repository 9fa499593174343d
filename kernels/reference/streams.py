"""The reference for hyper-connections."""

from torch import Tensor

from tailrace.kernels.streams import Connection


def read_streams(out: Tensor, gates: Tensor | None, streams: Tensor, rule: Connection) -> None:
    each = streams.view(len(out), -1, out.shape[1])
    n = each.shape[1]
    inverse_rms = (streams.square().mean(1, keepdim=True) + rule.norm_eps).rsqrt()
    z = streams @ rule.weight.T * inverse_rms * rule.scales + rule.biases
    out[:] = ((z[:, :n, None].sigmoid() + rule.eps) * each).sum(1)
    if gates is None:
        return
    comb = z[:, 2 * n :].view(-1, n, n).softmax(2) + rule.eps
    for along in [1, *[2, 1] * (rule.iterations - 1)]:
        comb /= comb.sum(along, keepdim=True) + rule.eps
    gates[:, :n], gates[:, n:] = 2 * z[:, n : 2 * n].sigmoid(), comb.flatten(1)


def write_streams(streams: Tensor, delta: Tensor, gates: Tensor) -> None:
    each = streams.view(len(delta), -1, delta.shape[1])
    n = each.shape[1]
    each[:] = gates[:, :n, None] * delta[:, None] + gates[:, n:].view(-1, n, n).mT @ each
