"""In-place selection for kernels. numba's `np.partition` copies its input and takes seconds to compile."""

from trailvec.data.ragged import IntArray
from trailvec.utils.jit import compile_inline


@compile_inline
def partition_keys(keys: IntArray, count: int) -> None:
    """Reorder `keys` by quickselect, so that the `count` smallest come first, for `count < len(keys)`."""
    first = 0
    last = len(keys) - 1
    while first < last:
        pivot = keys[(first + last) // 2]
        left = first
        right = last
        while left <= right:
            while keys[left] < pivot:
                left += 1
            while keys[right] > pivot:
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                left += 1
                right -= 1
        if right < count:
            first = left
        if count < left:
            last = right
