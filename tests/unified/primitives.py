"""Inputs and references that the tests of every backend's primitives share."""

import torch

from unified import Adjacency, Score

ATTENTION = [
    ("none", 3, 0, 5, False),
    ("dot", 2, 7, 7, False),
    ("dot", 1, 150, 3, True),
    ("additive", 4, 1, 130, True),
    ("additive", 18, 1, 2, False),
    ("additive", 2, 70, 70, False),
]
"""The score's form, the heads, the widths of the score's ends and of the values, and whether the heads share those."""


def assert_same(ours, theirs, inputs):
    """In results and gradients, within 1e-4 of the largest of each."""
    direction = torch.randn_like(ours)
    found, expected = ([out, *torch.autograd.grad(out, inputs, direction.to(out))] for out in (ours, theirs))
    for own, other in zip(found, expected, strict=True):
        torch.testing.assert_close(own, other, rtol=0, atol=1e-4 * float(other.detach().abs().max()) + 1e-6)


def uneven_edges(count=90, device="cpu"):
    """From 11 sources to 6 destinations, of which the last has no edges and the first about half."""
    dst = (5 * torch.rand(count) ** 2.5).long()
    return Adjacency.of(torch.randint(10, (count,)), dst, 11, 6).to(torch.device(device))


def attention_case(form, heads, score_width, width, tied, count=90, device="cpu"):
    def random(*shape):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.25).requires_grad_()

    ends = [] if form == "none" else [random(11, heads, score_width), random(6, heads, score_width)]
    vectors = random(heads, score_width) if form == "additive" else None
    score, values = Score(*ends, vectors=vectors, bias=random(count, heads)), random(11, 1 if tied else heads, width)
    return uneven_edges(count, device), score, values, [values, *(part for part in score[:4] if part is not None)]


def attention_by_loop(edges, score, values):
    rows = []
    for i, (first, last) in enumerate(edges.offsets.unfold(0, 2, 1).tolist()):
        j, scores = edges.sources[first:last], score.bias[first:last]
        if score.vectors is not None:
            both = score.src[j] + score.dst[i]
            scores = scores + (torch.maximum(both, score.slope * both) * score.vectors).sum(2)
        elif score.src is not None:
            scores = scores + (score.src[j] * score.dst[i]).sum(2)
        rows.append((scores.softmax(0)[..., None] * values[j]).sum(0))
    return torch.stack(rows)
