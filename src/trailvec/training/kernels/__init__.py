"""Building blocks of the training kernels: SIMD arithmetic, random numbers, threads and aligned tables."""
