"""Each loss and measure on a case small enough to work out by hand."""

from math import erf, exp, log, sqrt

import torch
from pytest import approx

from splitreel.analysis.measures import coherence, similarity
from splitreel.training import losses

T = torch.tensor
AXES = T([[2.0, 0], [0, 3]])  # two prototypes, whose lengths must not matter


def test_balance():
    shares = T([[[0.9, 0.1], [0.6, 0.4], [0.3, 0.7]]])  # their means are 0.6 and 0.4
    assert losses.balance(shares, T([[2.0, 1]])) == approx(2 * (2 / 3 * 0.6 + 1 / 3 * 0.4))


def test_z_loss():
    assert losses.z_loss(T([[[0, 0], [log(3), 0]]])) == approx((log(2) ** 2 + log(4) ** 2) / 2)


def test_load_variance():
    first, second = 0.5, (1 + erf(-2 / sqrt(2))) / 2  # at the threshold, and two deviations below it
    expected = ((first - second) / 2) ** 2 / ((first + second) / 2) ** 2
    assert losses.load_variance(T([[[1.0, 0]]]), T([[[1.0, 0.2]]]), 1, 0.5) == approx(expected)


def test_align_teaches_the_router_alone():
    shares, prototypes = T([[[0.25, 0.75]]], requires_grad=True), AXES.clone().requires_grad_()
    sure = exp(5) / (exp(5) + 1)
    loss = losses.align(shares, T([[[4.0, 0]]]), prototypes)
    assert loss.item() == approx(sure * log(sure / 0.25) + (1 - sure) * log((1 - sure) / 0.75))
    loss.backward()
    assert prototypes.grad is None and shares.grad[0, 0, 0] < 0


def test_pull():
    past = T([[1.0, 0], [3, 4]])  # the prototypes' best cosines are 1 and 0.8
    assert losses.pull(T([[[4.0, 0]]]), past, AXES) == approx(-0.2 * log(exp(5) + 1) + (0 + 0.2) / 2)


def test_push():
    assert losses.push(T([[1.0, 0], [3, 4], [0, 2]]), 0.2) == approx((0.4 + 0 + 0.6) / 3)


def test_the_bias_moves_against_the_load_and_is_clipped():
    assert losses.rebalanced(T([0, 0, 0.0995, -0.1]), T([9.0, 5, 0, 6]), 0.001).tolist() == approx(
        [-0.001, 0, 0.1, -0.1]
    )


def test_coherence():
    regions = T([[[0, 0, 1]], [[0, 0, 1]]])  # two frames of one row
    choices = T([[[[0, 0, 2]], [[0, 1, 2]]]])
    assert coherence(choices, regions) == approx(((3 / 4 + 1) / 2, 1, 1 / 3, 1 / 2))
    assert coherence(0 * choices[:, :1], regions[:1]) == (1, 0, None, 0)


def test_similarity():
    assert similarity([T([[1.0], [3], [0]]), T([[[0.0]], [[4]], [[2]]])]) == approx((0.6 + 0 + 0.8) / 3)
