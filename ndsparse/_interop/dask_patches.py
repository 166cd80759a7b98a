"""Two places where Dask misjudges our chunks, and has no hook.

Each wraps a private function, and changes its answer for our arrays alone. `tests/interop` fails
if a new Dask still needs one and has renamed the function.
"""

from typing import Any

import jax

from ndsparse._core.storage import is_sparse


def multiply_chunk_by_chunk(array: Any) -> None:
    """Dask takes every type with "sparse" in its name, but for pydata's, for a SciPy matrix.

    Its `tensordot` would then join all the chunks along the summed axis in one worker's memory.
    """
    if is_matrix := getattr(array.routines, "_tensordot_is_sparse", None):
        is_ours = lambda x: is_sparse(array.utils.meta_from_array(x))
        array.routines._tensordot_is_sparse = lambda x: is_matrix(x) and not is_ours(x)


def measure_shards(shuffle: Any) -> None:
    """In a large rechunking, workers measure what they send each other with `memoryview`."""
    if (measure := getattr(shuffle, "_mean_shard_size", None)) is None:
        return

    def mean_size(shards: Any) -> int:
        sizes = [x.nbytes for x in jax.tree.leaves(shards, _is_shard) if is_sparse(x)]
        return sum(sizes) // len(sizes) if sizes else measure(shards)

    shuffle._mean_shard_size = mean_size


def _is_shard(x: Any) -> bool:
    return not isinstance(x, list | tuple)
