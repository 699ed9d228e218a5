"""The SIFT, word and moment kernels against their torch references."""

import os

import pytest
import torch
from helpers import run_python
from hypothesis import given
from hypothesis import strategies as st

from salnet.kernels.dense_sift import MIRROR, ODD_OFFSET, compute_orientation_maps, pool_descriptors
from salnet.kernels.dispatch import load_kernels
from salnet.kernels.moments import add_moments
from salnet.kernels.words import QuantizedCodebook


@pytest.fixture(scope="module")
def kernels():
    return load_kernels("words") or pytest.skip("needs AVX2")


@given(st.integers(1, 40), st.integers(1, 40))
def test_compute_orientation_maps_matches_reference(height, width):
    gray = torch.rand(1, height, width, generator=torch.Generator().manual_seed(height))
    actual, expected = (compute_orientation_maps(gray, fused) for fused in (True, False))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@given(st.integers(1, 9), st.integers(1, 6), st.integers(30, 50), st.booleans())
def test_pool_descriptors_matches_reference(size, step, width, root):
    generator = torch.Generator().manual_seed(width)
    maps = torch.rand(1, 33, width, 8, generator=generator) ** 4
    taps = torch.rand(size, generator=generator)
    for quantize, tolerance in ((False, 1e-5), (True, 1)):
        actual, expected = (
            pool_descriptors(maps, taps, step, root, fused, quantize) for fused in (True, False)
        )
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
        assert (actual.float() - expected).abs().mean() < 0.01


@given(st.integers(0, 40), st.integers(2, 200), st.booleans())
def test_word_index_matches_reference(kernels, count, word_count, paired):
    generator = torch.Generator().manual_seed(word_count)
    words = torch.randn(word_count, 128, generator=generator) / 10
    words = (words + words.flip(0)[:, MIRROR]) if paired else words
    codebook = QuantizedCodebook.from_float(words, torch.zeros(word_count), paired)
    folded = torch.randint(50, (count, 128), generator=generator) - 25 * (torch.arange(128) < 64)
    descriptors = (folded + ODD_OFFSET * (torch.arange(128) < 64)).byte()
    actual = kernels.WordIndex(codebook).search(descriptors, (0, word_count))
    scores = torch.nn.functional.linear(folded.float(), *codebook.dequantize())
    assert actual.shape == (count,)
    assert (scores.amax(1) - scores[range(count), actual] < 1e-3).all()


@given(st.integers(2, 200), st.booleans())
def test_search_matches_kernel(kernels, word_count, paired):
    generator = torch.Generator().manual_seed(word_count)
    words = torch.randn(word_count, 128, generator=generator) / 10
    words = (words + words.flip(0)[:, MIRROR]) if paired else words
    codebook = QuantizedCodebook.from_float(words, torch.zeros(word_count), paired)
    maps, taps = torch.rand(1, 24, 24, 8, generator=generator) ** 8, torch.ones(2)
    floats, quantized = (pool_descriptors(maps, taps, 2, True, False, q) for q in (False, True))
    expected = kernels.WordIndex(codebook).search(quantized, (0, word_count))
    assert (codebook.search(floats, (0, word_count)) == expected).float().mean() > 0.97


def test_word_index_is_identical_with_avx2_alone(kernels, tmp_path):
    if not kernels.CPU_FEATURES & {"avx512vnni", "avxvnni"}:
        pytest.skip("this processor already uses AVX2 alone")
    program = """
import torch
from salnet.kernels.dispatch import load_kernels
from salnet.kernels.words import QuantizedCodebook
torch.manual_seed(0)
codebook = QuantizedCodebook.from_float(torch.randn(300, 128).sign(), torch.zeros(300), True)
descriptors = (255 * (torch.rand(500, 128) < 0.6)).byte()
words = load_kernels("words").WordIndex(codebook).search(descriptors, (0, 300)).tolist()
print(words)
"""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    result = run_python("-c", program, env={**os.environ, **target, "NUMBA_CACHE_DIR": tmp_path})
    exec(program, variables := {})
    assert len(set(variables["words"])) > 50
    assert result.stdout.strip() == str(variables["words"])


def test_word_index_does_not_saturate_on_extreme_bytes(kernels):
    codebook = QuantizedCodebook.from_float(torch.randn(300, 128).sign(), torch.zeros(300), False)
    codebook = codebook._replace(max_score=torch.tensor(200.0))  # these are not unit vectors
    descriptors = (255 * (torch.rand(500, 128) < 0.6)).byte()
    actual = kernels.WordIndex(codebook).search(descriptors, (0, 300))
    folded = descriptors.float() - ODD_OFFSET * (torch.arange(128) < 64)
    scores = torch.nn.functional.linear(folded, *codebook.dequantize())
    assert (scores.amax(1) - scores[range(500), actual]).max() < 0.05


@pytest.mark.parametrize(("gaussian_count", "spread"), [(2, 1), (70, 5), (32, 3000)])
def test_add_moments_matches_reference(gaussian_count, spread):
    logits = spread * (torch.randn(300, gaussian_count) - 2)
    powers, sets = torch.randn(300, 32), torch.randint(3, (300,))
    actual = torch.zeros(3, gaussian_count, 32)
    expected = actual.double()
    add_moments(logits, powers, sets, actual)
    add_moments(logits.double(), powers.double(), sets, expected)
    assert 0 < (actual - expected).norm() < 2e-3 * expected.norm()
