"""N-dimensional batched sparse arrays for JAX."""

import sys as _sys
import typing as _typing

from ndsparse import _stored, linalg as linalg
from ndsparse._constants import *  # noqa: F403
from ndsparse._core.array import SparseArray as SparseArray
from ndsparse._core.base import JAXSparse as JAXSparse
from ndsparse._core.bcoo import BCOO as BCOO
from ndsparse._core.bcsr import BCSR as BCSR
from ndsparse._core.errors import (
    CapacityError as CapacityError,
    CuSparseEfficiencyWarning as CuSparseEfficiencyWarning,
    SparseEfficiencyError as SparseEfficiencyError,
    SparseEfficiencyWarning as SparseEfficiencyWarning,
)
from ndsparse._core.invariants import debug_checks as debug_checks
from ndsparse._core.pattern import Pattern as Pattern
from ndsparse._core.seal import unsealed as unsealed
from ndsparse._devices.batches import (
    RowBlocks as RowBlocks,
    map_shards as map_shards,
    shard_batch as shard_batch,
    split_rows as split_rows,
)
from ndsparse._devices.matrix.build import distribute as distribute, shard_rows as shard_rows
from ndsparse._devices.matrix.matrix import DistributedMatrix as DistributedMatrix
from ndsparse._interop.blocks import from_blocks as from_blocks, to_blocks as to_blocks
from ndsparse._interop.files.by_extension import (
    load as load,
    load_npz as load_npz,
    save as save,
    save_npz as save_npz,
)
from ndsparse._interop.plot import spy as spy
from ndsparse._jax_sparse import submodules as _submodules
from ndsparse._jax_sparse.functions import *  # noqa: F403
from ndsparse._jax_sparse.matrices import (
    COO as COO,
    CSC as CSC,
    CSR as CSR,
    coo_fromdense as coo_fromdense,
    coo_matmat as coo_matmat,
    coo_matvec as coo_matvec,
    coo_todense as coo_todense,
    csr_fromdense as csr_fromdense,
    csr_matmat as csr_matmat,
    csr_matvec as csr_matvec,
    csr_todense as csr_todense,
)
from ndsparse._jax_sparse.sampling import (
    bcoo_dot_general_sampled as bcoo_dot_general_sampled,
    bcoo_extract as bcoo_extract,
    bcsr_extract as bcsr_extract,
)
from ndsparse._kernels.backend import backend as backend
from ndsparse._kernels.native import show_config as show_config
from ndsparse._ops.building.aliases import (
    as_coo as as_coo,
    asCOO as asCOO,
    asnumpy as asnumpy,
    can_cast as can_cast,
    concat as concat,
    empty_like as empty_like,
    finfo as finfo,
    from_numpy as from_numpy,
    iinfo as iinfo,
    isdtype as isdtype,
    issparse as issparse,
    permute_dims as permute_dims,
    result_type as result_type,
)
from ndsparse._ops.building.asarray import asarray as asarray
from ndsparse._ops.building.assemble import (
    atleast_1d as atleast_1d,
    atleast_2d as atleast_2d,
    block as block,
    diag as diag,
    hstack as hstack,
    identity as identity,
    meshgrid as meshgrid,
    vstack as vstack,
)
from ndsparse._ops.building.concatenate import (
    block_diag as block_diag,
    concatenate as concatenate,
    split as split,
    stack as stack,
)
from ndsparse._ops.building.create import (
    diags as diags,
    empty as empty,
    eye as eye,
    full as full,
    full_like as full_like,
    ones as ones,
    ones_like as ones_like,
    zeros as zeros,
    zeros_like as zeros_like,
)
from ndsparse._ops.building.from_coords import from_coords as from_coords
from ndsparse._ops.building.pad_repeat_diff import diff as diff, pad as pad, repeat as repeat
from ndsparse._ops.building.random import random as random
from ndsparse._ops.common.bookkeeping import (
    compact as compact,
    count_stored as count_stored,
    stored_mask as stored_mask,
    validate as validate,
)
from ndsparse._ops.common.convert import todense as todense
from ndsparse._ops.elementwise.functions import elemwise as elemwise, map_values as map_values
from ndsparse._ops.elementwise.nonzero import (
    argwhere as argwhere,
    flatnonzero as flatnonzero,
    nonzero as nonzero,
)
from ndsparse._ops.elementwise.ufuncs import *  # noqa: F403
from ndsparse._ops.graphs.pack import pack as pack
from ndsparse._ops.graphs.packed import PackedBatch as PackedBatch
from ndsparse._ops.indexing.drop import drop as drop
from ndsparse._ops.indexing.take import (
    delete as delete,
    dynamic_slice as dynamic_slice,
    take as take,
    take_along_axis as take_along_axis,
    unstack as unstack,
)
from ndsparse._ops.layers.attention import attention as attention
from ndsparse._ops.layers.conv import (
    ConvPlan as ConvPlan,
    conv as conv,
    conv_transpose as conv_transpose,
)
from ndsparse._ops.layers.pool import pool as pool
from ndsparse._ops.layers.softmax import log_softmax as log_softmax, softmax as softmax
from ndsparse._ops.plans.gather import gather as gather, scatter_add as scatter_add
from ndsparse._ops.plans.transpose_plan import TransposePlan as TransposePlan
from ndsparse._ops.plans.union_plan import UnionPlan as UnionPlan
from ndsparse._ops.products.compound import (
    inner as inner,
    kronsum as kronsum,
    matrix_power as matrix_power,
    vdot as vdot,
)
from ndsparse._ops.products.einsum import (
    dot as dot,
    einsum as einsum,
    kron as kron,
    outer as outer,
    tensordot as tensordot,
    vecdot as vecdot,
)
from ndsparse._ops.products.matmul import (
    addmm as addmm,
    dot_general as dot_general,
    matmul as matmul,
    sampled_matmul as sampled_matmul,
)
from ndsparse._ops.products.sparse_sparse.product_plan import ProductPlan as ProductPlan
from ndsparse._ops.reductions.averages import average as average
from ndsparse._ops.products.covariance import corrcoef as corrcoef, cov as cov
from ndsparse._ops.reductions.groups import groupby as groupby
from ndsparse._interop.tables import from_table as from_table, to_table as to_table
from ndsparse._ops.reductions.histograms import bincount as bincount, histogram as histogram
from ndsparse._ops.reductions.quantiles import (
    median as median,
    nanmedian as nanmedian,
    nanpercentile as nanpercentile,
    nanquantile as nanquantile,
    percentile as percentile,
    quantile as quantile,
)
from ndsparse._ops.reductions.keep_top_k import keep_top_k as keep_top_k
from ndsparse._ops.building.map_indices import map_indices as map_indices
from ndsparse._ops.common.needed import with_needed_nse as with_needed_nse
from ndsparse._ops.reductions.order import (
    argmax as argmax,
    argmin as argmin,
    argsort as argsort,
    cumprod as cumprod,
    cumsum as cumsum,
    sort as sort,
    top_k as top_k,
)
from ndsparse._ops.reductions.reduce import (
    all as all,
    any as any,
    count_nonzero as count_nonzero,
    max as max,
    min as min,
    prod as prod,
    sum as sum,
    trace as trace,
)
from ndsparse._ops.reductions.sets import (
    isin as isin,
    searchsorted as searchsorted,
    unique as unique,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from ndsparse._ops.reductions.statistics import (
    allclose as allclose,
    array_equal as array_equal,
    logsumexp as logsumexp,
    mean as mean,
    nanargmax as nanargmax,
    nanargmin as nanargmin,
    nancumsum as nancumsum,
    nanmax as nanmax,
    nanmean as nanmean,
    nanmin as nanmin,
    nanprod as nanprod,
    nanreduce as nanreduce,
    nanstd as nanstd,
    nansum as nansum,
    nanvar as nanvar,
    std as std,
    var as var,
)
from ndsparse._ops.shape.broadcast import (
    broadcast_arrays as broadcast_arrays,
    broadcast_shapes as broadcast_shapes,
    broadcast_to as broadcast_to,
    tile as tile,
)
from ndsparse._ops.shape.diagonal import (
    diagonal as diagonal,
    diagonalize as diagonalize,
    tril as tril,
    triu as triu,
)
from ndsparse._ops.shape.reshape import (
    expand_dims as expand_dims,
    ravel as ravel,
    reshape as reshape,
    squeeze as squeeze,
)
from ndsparse._ops.shape.slicing import flip as flip, roll as roll
from ndsparse._ops.shape.transpose import (
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    swapaxes as swapaxes,
    transpose as transpose,
)
from ndsparse._ops.spatial.graphs import knn_graph as knn_graph, radius_graph as radius_graph
from ndsparse._ops.spatial.interpolate import map_coordinates as map_coordinates
from ndsparse._ops.spatial.vectors import edge_vectors as edge_vectors
from ndsparse._transforms.derivatives import (
    as_tangent as as_tangent,
    grad as grad,
    jacfwd as jacfwd,
    jacrev as jacrev,
    value_and_grad as value_and_grad,
)
from ndsparse._transforms.sparsify.interpreter import sparsify as sparsify
from ndsparse._transforms.values import tree_data as tree_data, tree_with_data as tree_with_data

jacobian = jacrev

# Type checkers cannot follow a computed `__all__`. They take `x as x` for an export.
if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))

__version__ = "0.2.0"

_stored.install(_sys.modules[__name__], linalg)
_submodules.install(_sys.modules[__name__])
