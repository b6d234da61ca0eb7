"""What the geometric references are written with. Constant factors of a basis are left to the map that follows it."""

import math

import torch


def gaps(s):
    """From each edge's destination to its source."""
    return s.pos[s.src] - s.pos[s.dst]


def distances(s):
    return gaps(s).norm(dim=1)


def units(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


def encoded(p, x):
    return p.linear("encoders.0.map", x) + p["encoders.0.activation.bias"]


def scalars_of(scalars, *carried):
    """The last layer's weights for what a state carries get a gradient of zero, and not none."""
    return scalars + 0 * sum(part.sum() for part in carried)


def added_up(values, rows, count):
    return values.new_zeros(count, *values.shape[1:]).index_add(0, rows, values)


def received(s, values):
    return added_up(values, s.dst, len(s))


def with_loops(s):
    loops = torch.arange(len(s))
    return type(s)(s.x, torch.cat([s.src, loops]), torch.cat([s.dst, loops]), pos=s.pos)


def softmax_by_destination(s, scores):
    return scores.exp() / received(s, scores.exp())[s.dst]


def cosine_fade(d):
    return ((torch.cos(math.pi * d / 5) + 1) / 2 * (d < 5))[:, None]


def polynomial_fade(d, cutoff=5):
    x = d / cutoff
    return ((1 - 28 * x**6 + 48 * x**7 - 21 * x**8) * (x < 1))[:, None]


def gaussians(d, count, end=5, start=0):
    centres = torch.linspace(start, end, count, dtype=d.dtype)
    return (-0.5 * ((d[:, None] - centres) / (centres[1] - centres[0])) ** 2).exp()


def bessel(d, count, cutoff=5):
    x = d[:, None] / cutoff
    return polynomial_fade(d, cutoff) * torch.sin(torch.arange(1, count + 1) * x * math.pi) / x


def exponential(d, count=32):
    centres = torch.linspace(math.exp(-5), 1, count, dtype=d.dtype)
    return cosine_fade(d) * (-((2 / count * (1 - math.exp(-5))) ** -2) * ((-d).exp()[:, None] - centres) ** 2).exp()


def standardized(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
