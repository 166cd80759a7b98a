"""Making a distributed matrix, and its dense operands, from what each process holds."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._core.storage import Buffers
from ndsparse._core.validation import as_values
from ndsparse._devices.matrix.exchange import Halo, Ring
from ndsparse._devices.matrix.line import DeviceLine
from ndsparse._devices.matrix.matrix import DistributedMatrix
from ndsparse._jax import lenient
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import resize_axis

# For each own rank, a vector of records.
Records = Mapping[int, np.ndarray]
_EXCHANGES = ("auto", "halo", "ring")
_LARGEST_INDEX = np.iinfo(np.int32).max
_REQUEST = np.dtype([("distance", np.int32), ("row", np.int32)])
# Processes agree on a dtype by its position here.
_DTYPES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    bfloat16 float16 float32 float64 complex64 complex128
""".split()  # noqa: SIM905


def _entry_dtype(values: Any) -> np.dtype:
    return np.dtype([("row", np.int32), ("column", np.int32), ("value", values)])


def _read(part: Any, first_row: int) -> tuple[np.ndarray, tuple[int, int]]:
    """The entries of one part, and the shape that they need."""
    a = operand(part)
    if not isinstance(a, SparseArray) or not a.ndim == a.n_sparse == 2:
        raise ValueError(f"distribute takes matrices with two sparse axes, not {a!r}")
    if not _jax.is_concrete(a):
        raise ValueError("distribute makes its plan on the host: call it outside jit")
    shape = first_row + a.shape[0], a.shape[1]
    if first_row < 0 or max(shape) > _LARGEST_INDEX:
        raise ValueError(f"rows {first_row} to {shape[0]} of {shape[1]} columns do not fit int32")
    listed = without_fill(a, "a product").to_bcoo()
    data, indices = _jax.to_host(listed.data), _jax.to_host(listed.indices)
    count = np.searchsorted(indices[:, 0], a.shape[0])
    records = np.empty(count, _entry_dtype(data.dtype))
    records["row"], records["column"] = indices[:count].T
    records["row"] += first_row
    records["value"] = data[:count]
    return records, shape


def _by_owner(records: np.ndarray, rows: np.ndarray, share: int, size: int) -> Iterator[Any]:
    """Cut records with sorted `rows` into those of each rank."""
    return enumerate(np.split(records, np.searchsorted(rows, share * np.arange(1, size))))


def _in_order(records: np.ndarray, sum_duplicates: bool) -> np.ndarray:
    cells = records["row"].astype(np.int64) << 32 | records["column"]
    if (cells[1:] > cells[:-1]).all():
        return records
    order = np.argsort(cells, kind="stable")
    records, is_first = records[order], np.diff(cells[order], prepend=-1) > 0
    if is_first.all():
        return records
    if not sum_duplicates:
        row, column, _ = records[~is_first][0]
        raise ValueError(
            f"cell ({row}, {column}) is in more than one part: let each process pass only its own "
            "entries, or pass sum_duplicates=True"
        )
    values, unique = records["value"], records[is_first]
    wide = {"b": bool, "i": object, "u": object, "c": complex}.get(values.dtype.kind, float)
    # Python's integers do not wrap round, and raise if they do not fit the field.
    unique["value"] = np.add.reduceat(values.astype(wide), np.flatnonzero(is_first), dtype=wide)
    return unique


def _padded(x: np.ndarray, length: int, value: Any = 0) -> np.ndarray:
    return resize_axis(x, 0, length, value, np)


def _capacity(line: DeviceLine, blocks: Iterable[np.ndarray]) -> int:
    nse = max(int(line.largest(max(map(len, blocks)))), 1)
    if nse > _LARGEST_INDEX:
        raise ValueError(f"one device would hold {nse} entries, which int32 cannot count")
    return nse


def _stack_blocks(line: DeviceLine, own: Records, shape: tuple[int, int]) -> BCSR:
    """A batch with one matrix on each device, from its entries in order and in its own numbers."""
    nse, rows = _capacity(line, own.values()), np.arange(shape[0] + 1, dtype=np.int32)
    stack = lambda function: line.stack({rank: function(x) for rank, x in own.items()})
    data = stack(lambda x: _padded(x["value"], nse))
    indices = stack(lambda x: _padded(x["column"], nse, shape[1]))
    indptr = stack(lambda x: np.searchsorted(x["row"], rows).astype(np.int32))
    return BCSR._wrap(Buffers(data, indices, indptr), shape)


def _ring(line: DeviceLine, own: Records, shares: tuple[int, int]) -> tuple[Any, Ring]:
    def by_distance(rank: int) -> list[np.ndarray]:
        records = own[rank]
        owners, records["column"] = np.divmod(records["column"], shares[1])
        distances = (owners - rank) % line.size
        ends = np.cumsum(np.bincount(distances, minlength=line.size))
        return np.split(records[np.argsort(distances, kind="stable")], ends[:-1])

    inner, remote = {}, {}
    for rank in own:
        inner[rank], *remote[rank] = by_distance(rank)
    nse = _capacity(line, itertools.chain(*remote.values()))
    stack = lambda function: line.stack(
        {rank: np.stack(list(map(function, blocks))) for rank, blocks in remote.items()}
    )
    data = stack(lambda x: _padded(x["value"], nse))
    indices = stack(lambda x: _padded(np.stack([x["row"], x["column"]], -1), nse, shares))
    # BCOO, since row pointers for all these blocks would be as long as those of the whole matrix.
    others = BCOO._wrap(Buffers(data, indices), shares)
    return (_stack_blocks(line, inner, shares), others), Ring()


def _needed_rows(records: np.ndarray, rank: int, share: int, size: int) -> list[np.ndarray]:
    """For each distance, the rows of that device that these entries refer to; none of their own."""
    columns = records["column"]
    needed = np.unique(columns[columns // share != rank])
    by_owner = dict(_by_owner(needed % share, needed, share, size))
    return [by_owner[(rank + distance) % size] for distance in range(size)]


def _requests(line: DeviceLine, needed: Any, share: int, lengths: Mapping[int, int]) -> Any:
    """Tell each device which of its rows to send. `lengths` has the most for each distance."""

    def message(rank: int, distance: int) -> tuple[int, np.ndarray]:
        records = np.empty(len(needed[rank][distance]), _REQUEST)
        records["distance"], records["row"] = distance, needed[rank][distance]
        return (rank + distance) % line.size, records

    arrived = line.deliver((message(rank, i) for rank in needed for i in lengths), _REQUEST)
    rows = lambda x, distance: _padded(
        x["row"][x["distance"] == distance], lengths[distance], share
    )
    return tuple(line.stack({rank: rows(x, i) for rank, x in arrived.items()}) for i in lengths)


def _halo(
    line: DeviceLine, own: Records, shares: tuple[int, int], needed: Any, lengths: np.ndarray
) -> tuple[Any, Halo]:
    share, distances = shares[1], tuple(np.flatnonzero(lengths).tolist())
    starts, inner, outer, borders = np.cumsum(lengths) - lengths, {}, {}, {}
    for rank, records in own.items():
        owners, records["column"] = np.divmod(records["column"], share)
        is_own = owners == rank
        inner[rank], remote, owners = records[is_own], records[~is_own], owners[~is_own]
        for i in distances:
            chosen = owners == (rank + i) % line.size
            places = np.searchsorted(needed[rank][i], remote["column"][chosen])
            remote["column"][chosen] = starts[i] + places
        borders[rank], remote["row"] = np.unique(remote["row"], return_inverse=True)
        outer[rank] = _in_order(remote, sum_duplicates=False)

    height, width = _capacity(line, borders.values()), max(int(lengths.sum()), 1)
    blocks = _stack_blocks(line, inner, shares), _stack_blocks(line, outer, (height, width))
    border = line.stack({rank: _padded(x, height, shares[0]) for rank, x in borders.items()})
    requests = _requests(line, needed, share, {i: lengths[i] for i in distances})
    return blocks, Halo(requests, border, distances)


def _agreed_dtype(line: DeviceLine, parts: Iterable[np.ndarray]) -> np.dtype:
    own = {records.dtype["value"].name for records in parts}
    is_given = line.largest([name in own for name in _DTYPES])
    given = [name for name, flag in zip(_DTYPES, is_given, strict=True) if flag]
    if len(given) != 1:
        raise ValueError(f"distribute needs parts that all have one dtype, but found {given}")
    return np.dtype(given[0])


def _share(line: DeviceLine, length: int, unit: str, pad: bool) -> int:
    """How many of `length` rows each device holds. JAX cuts arrays into equal parts only."""
    share = max(-(-length // line.size), 1)
    if share * line.size != length and not pad:
        raise ValueError(
            f"{length} {unit} do not give {line.size} devices equal shares: pass pad=True to add "
            f"zeros up to {share * line.size} {unit}, and leave those out of means and extrema"
        )
    return share


@lenient
def distribute(
    parts: Any,
    mesh: jax.sharding.Mesh,
    axis_name: str,
    *,
    first_row: int = 0,
    shape: tuple[int, int] | None = None,
    pad: bool = False,
    sum_duplicates: bool = False,
    exchange: str = "auto",
) -> DistributedMatrix:
    """Spread a matrix over devices in equal runs of rows. No process needs to hold all of it.

    All processes call this together, each with entries of its own, which travel to the devices
    that own their rows. If one process's parts are refused or fail to load, all processes raise.

    Args:
        parts: a sparse matrix of any library, or an iterable of them such as
            `map(ndsparse.load, paths)`. Column numbers are those of the whole matrix.
        mesh: the devices.
        axis_name: the mesh axis along which they all lie.
        first_row: where row 0 of this process's parts lies in the whole matrix.
        shape: of the whole matrix; by default, the least that holds every part.
        pad: add empty rows and columns, up to multiples of the number of devices. Other shapes are
            otherwise an error.
        sum_duplicates: add up a cell that several parts hold, which is otherwise an error.
        exchange: `"halo"` sends each device the rows of a dense operand that it needs. `"ring"`
            passes all rows round, one device's at a time. `"auto"` takes the ring if a device
            needs over half of the other devices' rows.
    """
    line = DeviceLine(mesh, axis_name)

    def read_parts() -> list[Any]:
        if exchange not in _EXCHANGES:
            raise ValueError(f"unknown exchange {exchange!r}: choose one of {_EXCHANGES}")
        each = parts if isinstance(parts, Iterable) and not hasattr(parts, "shape") else [parts]
        read = [_read(part, operator.index(first_row)) for part in each]
        for _, extent in read:
            if shape is not None and (len(shape) != 2 or np.greater(extent, shape).any()):
                raise ValueError(f"a part reaches to {extent}, which lies outside shape {shape}")
        return read

    read = line.together(read_parts)
    extents = line.largest(np.max([shape or (0, 0), *(extent for _, extent in read)], 0))
    rows, columns = extents.tolist()
    shares = _share(line, rows, "rows", pad), _share(line, columns, "columns", pad)
    if max(shares) * line.size > _LARGEST_INDEX:
        raise ValueError(f"the shape {(rows, columns)} does not fit int32")
    dtype = _entry_dtype(_agreed_dtype(line, (records for records, _ in read)))
    messages = (cut for x, _ in read for cut in _by_owner(x, x["row"], shares[0], line.size))
    arrived = line.deliver(messages, dtype)
    read.clear()
    own = line.together(
        lambda: {rank: _in_order(arrived.pop(rank), sum_duplicates) for rank in line.own_ranks}
    )
    blocks, plan = _plan(line, own, shares, exchange)
    return DistributedMatrix(blocks, plan, line, shares, False)


def _plan(line: DeviceLine, own: Records, shares: tuple[int, int], exchange: str) -> Any:
    for records in own.values():
        records["row"] %= shares[0]
    if exchange != "ring" or line.size == 1:
        needed = {rank: _needed_rows(x, rank, shares[1], line.size) for rank, x in own.items()}
        lengths = line.largest(np.max([list(map(len, rows)) for rows in needed.values()], 0))
        if exchange == "halo" or 2 * lengths.sum() <= (line.size - 1) * shares[1]:
            return _halo(line, own, shares, needed, lengths)
    return _ring(line, own, shares)


@lenient
def shard_rows(
    rows: Any,
    mesh: jax.sharding.Mesh,
    axis_name: str,
    *,
    length: int | None = None,
    pad: bool = False,
) -> jax.Array:
    """A dense operand for a distributed matrix: split by rows, as that is.

    Args:
        rows: the whole array, of which only this process's rows are read, so that a memory-mapped
            file serves. Or a function that gives the rows `(start, stop)`.
        mesh: the devices.
        axis_name: the mesh axis along which they all lie.
        length: the number of rows, if `rows` is a function.
        pad: add rows of zeros, up to a multiple of the number of devices, as in `distribute`.
    """
    line = DeviceLine(mesh, axis_name)
    if callable(rows) == (length is None):
        raise TypeError("shard_rows takes either an array, or a function and length=")
    read: Callable[..., Any] = rows if callable(rows) else lambda start, stop: rows[start:stop]
    total = len(rows) if length is None else length

    def part(rank: int) -> np.ndarray:
        share = _share(line, total, "rows", pad)
        start, stop = min(rank * share, total), min((rank + 1) * share, total)
        x = _jax.to_host(as_values(read(start, stop)))
        if len(x) != stop - start:
            raise ValueError(f"asked for rows {start} to {stop}, but got {len(x)} rows")
        # A device may keep this memory, which the caller could write to.
        return np.array(_padded(x, share))

    return line.concatenate(line.together(lambda: {i: part(i) for i in line.own_ranks}))
