"""The decoder `rotation` against complex arithmetic, and the loss with loops among the negatives."""

import numpy as np
import pytest
import torch

from launch.tasks.decoders import Rotation
from launch.tasks.link_head import LinkHead
from launch.tasks.target import Target
from sampling.batch import Batch, Pairs

WIDTH = 8


def build_decoder(**target):
    torch.manual_seed(0)
    decoder = Rotation(WIDTH, Target(kind="link", relations=3, **target))
    torch.nn.init.normal_(decoder.shifts)
    return decoder


def as_complex(x):
    return torch.complex(*x.chunk(2, -1))


@pytest.mark.parametrize(("src_shape", "dst_shape"), [((5, 1), (5, 1)), ((5, 1), (1, 7)), ((1, 7), (5, 1))])
def test_a_score_is_minus_the_distance_after_the_turn_and_the_shift(src_shape, dst_shape):
    decoder = build_decoder()
    src, dst, relations = torch.randn(*src_shape, WIDTH), torch.randn(*dst_shape, WIDTH), torch.randint(3, (5, 1))
    moved = as_complex(src) * torch.exp(1j * decoder.angles[relations]) + as_complex(decoder.shifts[relations])
    torch.testing.assert_close(decoder(src, dst, relations), -(moved - as_complex(dst)).norm(dim=-1, keepdim=True))


@pytest.mark.parametrize(
    ("target", "expected"), [({"symmetric_relations": [1]}, [False, True, False]), ({"symmetric": True}, [True] * 3)]
)
def test_only_symmetric_relations_score_both_directions_alike(target, expected):
    decoder = build_decoder(**target)
    u, v = torch.randn(2, 3, WIDTH)
    relations = torch.arange(3)
    assert decoder(u, v, relations).isclose(decoder(v, u, relations))[:, 0].tolist() == expected
    assert (decoder(u, u, relations) < -0.1).all()


def test_loops_join_the_negatives_of_every_edge_but_a_loop():
    decoder = build_decoder()
    h = torch.randn(4, WIDTH)
    pairs = Pairs(torch.tensor([0, 0]), torch.tensor([[0, 2], [1, 2]]), [torch.tensor([[3]])] * 2, [])
    loss, count = LinkHead(decoder, "softmax", "mrr", True, True).loss(h, Batch(np.arange(2), {}, pairs=[pairs]))

    def cross_entropy(*edges):
        src, dst = h[torch.tensor(edges).T]
        return -decoder(src, dst, torch.zeros(len(edges), dtype=torch.long)).log_softmax(0)[0, 0]

    of_edge = cross_entropy((0, 1), (3, 1), (1, 1)) + cross_entropy((0, 1), (0, 3), (0, 0))
    of_loop = cross_entropy((2, 2), (3, 2)) + cross_entropy((2, 2), (2, 3))
    torch.testing.assert_close(loss, of_edge + of_loop)
    assert count == 4
