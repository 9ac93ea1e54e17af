import numpy as np
import pytest
from numpy.testing import assert_allclose

from expertmesh.core.messages import Draw, DrawRule

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.2] + [1e-9] * 32)
LOGITS = np.log(PROBABILITIES).astype(np.float32) + 7


def draw_many(ops, count=4000, **rule):
    draws = [Draw(DrawRule(**rule), position) for position in range(count)]
    return [sample.token for sample in ops.draw(np.tile(LOGITS, (count, 1)), draws)]


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, PROBABILITIES[:5]),
        ({"temperature": 0.5}, PROBABILITIES[:5] ** 2),
        ({"temperature": 1e-5}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 1, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(ops, rule, weights):
    expected = np.divide(weights, np.sum(weights))
    shares = np.bincount(draw_many(ops, **rule), minlength=5) / 4000
    assert (abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / 4000)).all()


def test_a_draw_depends_on_seed_and_choice(ops, portable):
    tokens = draw_many(ops, 50, temperature=1, seed=1)
    assert tokens == draw_many(portable, 50, temperature=1, seed=1)
    assert tokens != draw_many(ops, 50, temperature=1, seed=2)
    assert tokens != draw_many(ops, 50, temperature=1, seed=1, choice=1)


def test_logprobs_are_those_of_the_unfiltered_model(ops):
    (sample,) = ops.draw(LOGITS[None], [Draw(DrawRule(temperature=0.1, top_k=1, logprobs=3), 0, known=36)])
    assert sample.token == 36
    assert_allclose(sample.logprob, np.log(1e-9), rtol=1e-6)
    assert [token for token, _ in sample.alternatives] == [1, 3, 4]
    assert_allclose([value for _, value in sample.alternatives], np.log([0.4, 0.25, 0.2]), atol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("rule", [DrawRule(), DrawRule(1.0, top_p=0.5, logprobs=2), DrawRule(1.0, top_k=4)])
def test_logits_that_are_not_finite_give_no_token(ops, bad, rule):
    assert ops.draw(np.full((1, 37), bad, np.float32), [Draw(rule, 0)])[0].token < 0
