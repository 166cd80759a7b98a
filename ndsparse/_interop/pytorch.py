"""To and from torch. Values cross through DLPack; indices are checked on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core import canonical, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.operation import operation
from ndsparse._interop import host
from ndsparse._interop.optional import import_optional, is_instance
from ndsparse._ops.shape.reshape import reshape
from ndsparse._ops.shape.transpose import swapaxes

_PLATFORMS = {"cpu": "cpu", "cuda": "gpu"}


def _values_from(tensor: Any) -> Any:
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        # DLPack would narrow integers without checking that they fit.
        return validation.as_values(tensor.cpu().numpy())
    if _PLATFORMS.get(tensor.device.type) == jax.default_backend():
        # torch has no read-only tensors, so JAX gets one that nobody else holds.
        return jax.dlpack.from_dlpack(tensor.clone())
    return canonical.to_device(np.asarray(jax.dlpack.from_dlpack(tensor.cpu())))


def _as_stored(x: Any, by_column: bool) -> SparseArray:
    """CSR, CSC, BSR and BSC: a BCSR whose dense axes start with those of a block, if any."""
    structure = (x.row_indices, x.ccol_indices) if by_column else (x.col_indices, x.crow_indices)
    indices, indptr = (get().cpu().numpy() for get in structure)
    data, n_batch = _values_from(x.values()), indptr.ndim - 1
    block = data.shape[n_batch + 1 : data.ndim - x.dense_dim()]
    extents = [x.shape[n_batch + i] // size for i, size in enumerate(block or (1, 1))]
    extents = extents[::-1] if by_column else extents
    shape = (*x.shape[:n_batch], *extents, *data.shape[n_batch + 1 :])
    result = host.from_csr(data, indices, indptr, shape)
    return swapaxes(result, n_batch, n_batch + 1) if by_column else result


def blocks_of(x: Any) -> SparseArray | None:
    """The blocks of a BSR or BSC tensor without dense axes; None for anything else."""
    layout = str(x.layout) if is_instance(x, "torch", "Tensor") else ""
    if layout not in ("torch.sparse_bsr", "torch.sparse_bsc") or x.dense_dim():
        return None
    return _as_stored(x.detach(), by_column=layout.endswith("c"))._replace()


def _from_compressed(x: Any, by_column: bool) -> SparseArray:
    result = _as_stored(x, by_column)
    if result.ndim > x.ndim:
        result = reshape(swapaxes(result, result.n_batch + 1, result.n_batch + 2), tuple(x.shape))
    return result._replace()


def from_torch(x: Any) -> Any:
    if not is_instance(x, "torch", "Tensor"):
        return NotImplemented
    x, layout = x.detach(), str(x.layout).removeprefix("torch.")
    if layout == "strided":
        return _values_from(x)
    if layout == "sparse_coo":
        # `indices()` refuses a tensor that is not coalesced.
        return host.from_entries(x._indices().cpu().numpy(), _values_from(x._values()), x.shape)
    if layout in ("sparse_csr", "sparse_bsr", "sparse_csc", "sparse_bsc"):
        return _from_compressed(x, by_column=layout.endswith("c"))
    raise TypeError(f"cannot convert a tensor of layout {x.layout}: use tensor.to_sparse() first")


@operation
def to_torch(a: SparseArray, copy: bool = True) -> Any:
    torch = import_optional("torch", "torch", "to_torch")
    host.require_concrete(a, "to_torch")
    host.require_zero_fill(a, "a torch tensor")
    stored = host.stored_mask(a)
    counts = stored.sum(-1)
    fewest, most = int(counts.min(initial=a.nse)), int(counts.max(initial=0))
    # DLPack describes memory on one device.
    on_one_device = isinstance(a.data, jax.Array) and len(a.data.devices()) == 1
    data = torch.from_dlpack(a.data if on_one_device else jnp.asarray(np.asarray(a.data)))
    own = (lambda tensor: tensor.clone()) if copy else (lambda tensor: tensor)
    upload = lambda buffer: torch.tensor(buffer, device=data.device)
    if isinstance(a, BCSR):
        if fewest < most:
            raise ValueError(
                f"the elements of a batched torch CSR tensor have equally many entries, but these "
                f"have {fewest} to {most}: use A.to_bcoo().to_torch()"
            )
        indptr, indices = (host.for_each_element(a, x) for x in (a.indptr, a.indices))
        values = own(data.narrow(a.n_batch, 0, most).contiguous())
        return torch.sparse_csr_tensor(
            upload(indptr), upload(indices[..., :most]), values, a.shape, check_invariants=False
        )
    if fewest == a.nse or not a.n_batch:
        values = own(data.narrow(a.n_batch, 0, most).flatten(0, a.n_batch))
    else:
        values = data[upload(stored)]
    indices = upload(host.blocks_of(a).coordinate_rows())
    return torch.sparse_coo_tensor(
        indices, values, a.shape, is_coalesced=True, check_invariants=False
    )
