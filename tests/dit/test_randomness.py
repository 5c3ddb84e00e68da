import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dit.randomness import RowRandom, splitmix64


@given(st.integers(0, 2**63 - 1))
def test_the_hash_is_splitmix64(seed):
    state, expected = seed, []
    for _ in range(4):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(z ^ z >> 31)
    assert [value % 2**64 for value in splitmix64(seed, torch.arange(4)).tolist()] == expected


def test_draws_are_normal_and_independent_across_rows_purposes_and_seeds():
    rows = torch.arange(300)
    noise = RowRandom.of(rows, 0).normal("a", (1000,))
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    others = [RowRandom.of(rows, 0).normal("b", (1000,)), RowRandom.of(rows, 1).normal("a", (1000,))]
    for other in (*others, noise.roll(1, 0), noise.roll(1, 1)):
        assert abs(stats.pearsonr(noise.flatten(), other.flatten()).statistic) < 0.007  # four standard errors


def test_a_row_gets_the_same_numbers_in_any_batch():
    whole = RowRandom.of(torch.arange(40), 3).normal("noise", (4, 3, 3))
    assert torch.equal(RowRandom.of(torch.tensor([37, 2]), 3).normal("noise", (4, 3, 3)), whole[[37, 2]])
