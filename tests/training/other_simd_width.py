"""A script that checks the SGNS steps against NumPy with the SIMD width that this CPU would not choose.

LLVM splits or narrows the vectors to suit the real CPU.
"""

import importlib

import numba
from hypothesis import settings
from llvmlite import binding


def main():
    numba.njit(lambda: None)()  # numba fixes the real CPU's features at its first compilation.
    has_avx512 = "+avx512f" in binding.get_host_cpu_features().flatten()
    real_features = numba.config.CPU_FEATURES
    numba.config.CPU_FEATURES = "" if has_avx512 else "+avx512f"
    simd = importlib.import_module("trailvec.training.kernels.simd")
    numba.config.CPU_FEATURES = real_features
    assert (8 if has_avx512 else 16) == simd.LANES

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
    settings.load_profile("seeded")
    tests = importlib.import_module("test_steps")
    tests.test_steps_match_numpy_with_repeated_ids()
    tests.test_steps_without_negatives_match_numpy()


if __name__ == "__main__":
    main()
