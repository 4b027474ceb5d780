"""What a whole job is compared with: the recipe that people write today, and a copy with no filter."""

import dask.array as da
import numpy as np
import zarr


def recipe(stored, target, weights, on_gpu):
    """`stored` is a Zarr array, and `target` the path of one. Without `weights` it is a Gaussian of sigma 2."""
    if on_gpu:
        import cupy as xp
        from cupyx.scipy import ndimage, signal
    else:
        from scipy import ndimage, signal

        xp = np

    out = zarr.open_array(target, mode="r+")

    def block(values):
        x = xp.asarray(values).astype(np.float32)
        y = (
            ndimage.gaussian_filter(x, 2)
            if weights is None
            else signal.fftconvolve(x, xp.asarray(weights, np.float32), "same")
        )
        y = xp.clip(xp.rint(y), 0, 65535).astype(np.uint16) if out.dtype == np.uint16 else y
        return y.get() if on_gpu else y

    x = da.from_zarr(stored, chunks=[-(-(256 if stored.ndim == 3 else 4096) // n) * n for n in out.chunks])
    result = x.map_overlap(
        block, depth=8 if weights is None else len(weights) // 2, boundary="reflect", meta=x._meta.astype(out.dtype)
    )
    da.store(result, out, lock=False, scheduler="threads")


def compile_recipe(dtype):
    """cupyx compiles its kernels on their first use, which can take a minute and is no part of the recipe's time."""
    stored = zarr.create_array({}, shape=(32,) * 3, dtype="u2")
    recipe(stored, zarr.create_array({}, shape=stored.shape, dtype=dtype).store, None, on_gpu=True)


def copy(stored, target):
    """Both are tensorstore's arrays."""
    slab = max(128, target.chunk_layout.write_chunk.shape[0])
    writes = [target[a : a + slab].write(stored[a : a + slab]) for a in range(0, stored.shape[0], slab)]
    for write in writes:
        write.result()
