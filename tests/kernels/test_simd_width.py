"""Runs the kernels' parity tests with the 8-wide vectors of a CPU without AVX-512."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

from hybrid_search._kernels.simd import SIMD_WIDTH

PARITY_TESTS = [
    "tests/kernels/test_inference.py",
    "tests/kernels/test_encoder.py",
    "tests/kernels/test_compiled_env.py::test_fused_rollouts_match_python_stepping",
    "tests/learners/test_ppo_update.py",
    "tests/learners/test_sac_kernel.py",
]

# The package and Numba both read the CPU's features from llvmlite.
PYTEST_WITHOUT_AVX512 = """
import sys

import pytest
from llvmlite import binding

features = binding.get_host_cpu_features()
for name in features:
    if name.startswith(("avx512", "avx10")):
        features[name] = False
binding.get_host_cpu_features = lambda: features

from hybrid_search._kernels.simd import SIMD_WIDTH

assert SIMD_WIDTH == 8
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.skipif(SIMD_WIDTH == 8, reason="the other tests already use 8-wide vectors")
def test_kernels_match_torch_without_avx512(tmp_path):
    pytest_options = ["-q", "-x", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'pytest'}"]
    result = subprocess.run(
        [sys.executable, "-c", PYTEST_WITHOUT_AVX512, *pytest_options, *PARITY_TESTS],
        cwd=ROOT,
        env=os.environ | {"HYBRID_SEARCH_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
