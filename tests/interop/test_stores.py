"""Zarr and HDF5: ranges of rows, appending, Dask, AnnData, and stores that are damaged."""

import concurrent.futures
import functools
import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, dense_values, layouts, sparse_from, to_numpy
from hypothesis import given
from hypothesis import strategies as st
from real_data import samples

import ndsparse as nd
from ndsparse._interop.files import datasets, levels, pieces, writing

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
MATRIX = dense_values((7, 5))
CUBE = dense_values((4, 3, 2), seed=1)
RANGES = [slice(None), slice(1, 3), slice(-1, None), slice(2, 2), range(2, 99)]

pytestmark = pytest.mark.filterwarnings("error:.*lacks the chunk")


@pytest.fixture(params=[".zarr", ".h5"])
def path(request, tmp_path):
    return tmp_path / f"a{request.param}"


@pytest.fixture
def anndata():
    return pytest.importorskip("anndata")


@pytest.fixture
def dask_array():
    with pytest.importorskip("dask").config.set(scheduler="threads"):
        yield pytest.importorskip("dask.array")


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(levels, "SLAB", 3)
    monkeypatch.setattr(pieces, "ENTRIES", 3)


def assert_ranges(path, dense, ranges=RANGES, **options):
    for rows in ranges:
        got = to_numpy(nd.load(path, rows=rows, **options))
        np.testing.assert_array_equal(got, dense[rows.start : rows.stop : rows.step], strict=True)


def edit(path, change):
    if path.suffix == ".zarr":
        return change(zarr.open_group(path, mode="a", use_consolidated=False))
    with h5py.File(path, "a") as file:
        return change(file)


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def put(path, name, matrix, **attributes):
    def change(root):
        group = root.require_group(name)
        for buffer in ("data", "indices", "indptr"):
            group[buffer] = getattr(matrix, buffer)
        stated = {"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape}
        group.attrs.update(stated | attributes)

    edit(path, change)


@pytest.mark.parametrize("layout", layouts(3), ids=str)
def test_every_split_comes_back_in_parts(tmp_path, layout):
    a = sparse_from(CUBE, *layout)
    nd.save(tmp_path / "a.zarr", a)
    back = nd.load(tmp_path / "a.zarr", rows=slice(1, 3))
    assert (back.format, back.n_batch, back.n_dense) == (a.format, a.n_batch, a.n_dense)
    assert_same(back, CUBE[1:3])
    nd.save(tmp_path / "a.h5", a)
    assert_same(flat := nd.load(tmp_path / "a.h5", rows=slice(1, 3)), CUBE[1:3])
    assert flat.n_sparse == 3


@pytest.mark.parametrize(
    ("shape", "dtype", "fill", "format"),
    [
        ((7,), "int8", 0, "bcoo"),
        ((7, 5), "bool", 0, "bcoo"),
        ((7, 5), "complex64", 0, "bcsr"),
        ((7, 5), "float32", np.nan, "bcsr"),
        ((7, 3, 2), "complex64", 1j, "bcoo"),
        ((7, 3, 2), "bool", True, "bcoo"),
        ((7, 0), "uint32", 0, "bcoo"),
    ],
)
def test_appending_and_ranges(path, shape, dtype, fill, format):
    values = dense_values(shape, np.dtype(dtype))
    for part in (values[:0], values[:2], values[2:2], values[2:]):
        a = nd.asarray(part, format=format)
        nd.save(path, a.with_fill(fill) if fill else a, append=True)
    assert_ranges(path, np.where(values != 0, values, np.array(fill, dtype)))
    assert nd.load(path).format == format
    assert list(path.parent.iterdir()) == [path]


@given(ends=st.tuples(*[st.none() | st.integers(-9, 9)] * 2), step=st.sampled_from([1, 1, 2, -3]))
def test_rows_are_pythons_slices(tmp_path_factory, ends, step):
    for name in ("slices.h5", "slices.npz"):
        if not (path := tmp_path_factory.getbasetemp() / name).exists():
            nd.save(path, nd.asarray(MATRIX))
        assert_ranges(path, MATRIX, [slice(*ends, step)], shape=MATRIX.shape)


def test_options_that_cannot_apply(path):
    nd.save(path, a := nd.asarray(MATRIX))
    nd.save(npz := path.with_suffix(".npz"), a)
    for call, error, cause in [
        (lambda: nd.load(path, rows=(1, 3)), TypeError, r"slice\(start, stop\)"),
        (lambda: nd.load(path, rows=range(-2, 3)), ValueError, "negative"),
        (lambda: nd.load(path, rows=slice(2), shape=(2, 5)), ValueError, r"shape \(7, 5\)"),
        (lambda: nd.load(path, weights=2), ValueError, "no use for weights="),
        (lambda: nd.load(path, layer="b"), ValueError, "omit layer="),
        (lambda: nd.load(path.with_stem("b")), FileNotFoundError, r"b\."),
        (lambda: nd.load(npz, chunks=2), ValueError, "save it as .zarr"),
        (lambda: nd.save(npz, a, append=True), ValueError, "are for .zarr and .h5"),
        (lambda: nd.save(path, a.astype("float16")), ValueError, "float16.*use .npz"),
        (lambda: nd.save(path, a, layer="../b"), ValueError, "no name for a layer"),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_a_mismatch_is_not_appended(path):
    nd.save(path, a := nd.asarray(MATRIX))
    before = contents(path.parent)
    for added, cause in [
        (nd.asarray(MATRIX[:, :4]), r"\(7, 4\) to the stored \(7, 5\)"),
        (nd.asarray(MATRIX[0]), r"A\[None\]"),
        (a.astype("int32"), "int32 to the stored float32"),
        (a.with_fill(np.nan), "fill value nan to the stored 0"),
    ]:
        with pytest.raises(ValueError, match=cause):
            nd.save(path, added, append=True)
    assert contents(path.parent) == before


def test_an_axis_grows_past_32_bits(path):
    a = nd.from_coords(([5, 2**31 - 2], [0, 1]), np.float32([1, 2]), (2**31 - 1, 2))
    for _ in range(3):
        nd.save(path, a, append=True)
    assert_same(nd.load(path, rows=slice(-2, None)), np.float32([[0, 0], [0, 2]]))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        nd.load(path)
    with jax.enable_x64(True):
        assert nd.load(path).indices[-2:, 0].tolist() == [2**32 + 3, 3 * (2**31 - 1) - 1]


def test_pointers_grow_past_32_bits(path):
    """The first row claims 2^31 entries, of which only the last chunk is written."""
    nd.save(path, nd.zeros((1, 5), format="bcsr"), layer="a")

    def lengthen(root):
        root["a/indptr"][1] = 2**31
        for name in ("a/data", "a/indices"):
            root[name].resize((2**31,))
            root[name][-1] = 1

    edit(path, lengthen)
    nd.save(path, nd.asarray(MATRIX, format="bcsr"), layer="a", append=True)
    assert_same(nd.load(path, rows=slice(1, None)), MATRIX)
    with pytest.raises(ValueError, match="does not hold"):
        nd.load(path)


@pytest.mark.parametrize("many_rows", [2**24, -(2**24)], ids=["pointers", "coordinates"])
def test_only_the_range_is_touched(path, monkeypatch, many_rows):
    monkeypatch.setattr(writing, "_MANY_ROWS", many_rows)
    want = scipy.sparse.random_array((3000, 100), density=0.5, dtype="f", rng=0, format="csr")
    nd.save(path, nd.asarray(want, format="bcoo"), layer="a")
    touched, read = [], datasets.Dataset.read
    spy = lambda self, start, stop: touched.append(stop - start) or read(self, start, stop)
    monkeypatch.setattr(datasets.Dataset, "read", spy)
    nd.save(path, want[:10], layer="a", append=True)
    assert sum(touched) < 10
    assert_same(nd.load(path, rows=slice(1500, 1520)), want[1500:1520].toarray())
    assert sum(touched) < want.nnz / 4


@pytest.mark.parametrize("chunks", [None, (2**12,)])
def test_rows_of_columns_take_little_memory(tmp_path, monkeypatch, chunks):
    monkeypatch.setattr(levels, "SLAB", 2**13)
    want = scipy.sparse.random_array((1000, 600), density=0.5, dtype="f", rng=0, format="csc")
    with h5py.File(path := tmp_path / "10x.h5", "w") as file:
        for name in ("data", "indices", "indptr"):
            large = name != "indptr"
            file.create_dataset(
                f"matrix/{name}", data=getattr(want, name), chunks=(large and chunks) or None
            )
        file["matrix/shape"] = want.shape
    assert_same(nd.load(path, rows=slice(7, 9)), want[7:9].toarray())
    tracemalloc.start()
    nd.load(path, rows=slice(7, 9))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < want.data.nbytes / 2


@pytest.mark.parametrize("sample", samples("formats/binsparse/*.h5"))
def test_rows_of_binsparse_samples(sample, small_slabs):
    assert_ranges(sample, to_numpy(nd.load(sample)))


def test_rows_of_unsorted_symmetric_and_nested_levels(tmp_path, small_slabs):
    def write(dense, buffers, **descriptor):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.update(buffers)
            stated = {"version": "0.1", "shape": dense.shape, "data_types": {"values": "float32"}}
            file.attrs["binsparse"] = json.dumps(stated | descriptor)
        assert_ranges(tmp_path / "a.h5", dense)

    i, j = (x[::-1] for x in MATRIX.nonzero())
    write(MATRIX, {"indices_0": i, "indices_1": j, "values": MATRIX[i, j]}, format="COO")
    half = scipy.sparse.csr_array(lower := np.tril(MATRIX[:5], -1))
    buffers = {"pointers_to_1": half.indptr, "indices_1": half.indices, "values": half.data}
    write(lower + lower.T, buffers, format="CSR", structure="symmetric_lower")
    level = {"level_desc": "dense", "rank": 2, "level": {"level_desc": "element"}}
    custom = {"level": {"level_desc": "sparse", "rank": 1, "level": level}}
    buffers = {"indices_0": [0, 2], "values": CUBE[[0, 2]].ravel()}
    write(CUBE * np.float32([1, 0, 1, 0])[:, None, None], buffers, format="custom", custom=custom)


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_disorder_duplicates_and_strays_of_other_writers(path, format):
    buffers = np.float32([1, 2, 4, 8]), np.array([1, 0, 1, 0]), np.array([0, 3, 4])
    matrix = getattr(scipy.sparse, f"{format}_array")(buffers, shape=(2, 2))
    put(path, "a", matrix)
    assert_ranges(path, matrix.toarray(), RANGES[:2])
    edit(path, lambda root: root["a/indices"].__setitem__(3, 2**32))
    with pytest.raises(ValueError, match=str(2**32)):
        nd.load(path)


def test_another_writers_array_can_grow(path, small_slabs):
    put(path, "a", scipy.sparse.csc_array(MATRIX))
    for _ in range(2):
        nd.save(path, nd.asarray(MATRIX), layer="a", append=True)
    assert_same(nd.load(path), np.tile(MATRIX, (3, 1)))


def test_appends_of_several_threads_all_arrive(path):
    frames = [nd.asarray(np.full((1, 2), i + 1, "f")) for i in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda a: nd.save(path, a, append=True), frames))
    assert sorted(to_numpy(nd.load(path)).tolist()) == [[1, 1], [2, 2], [3, 3], [4, 4]]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["h5ad", 2, 3])
def test_anndata_both_ways(tmp_path, anndata, kind, small_slabs):
    layers = {"csc": scipy.sparse.csc_matrix(2 * MATRIX), "dense": 3 * MATRIX}
    cells = anndata.AnnData(scipy.sparse.csr_matrix(MATRIX), layers=layers)
    if kind == "h5ad":
        cells.write_h5ad(path := tmp_path / "cells.h5ad")
    else:
        with anndata.settings.override(zarr_write_format=kind):
            cells.write_zarr(path := tmp_path / "cells.zarr")
        assert_same(nd.load(path / "layers/dense"), 3 * MATRIX)
    for factor, layer in enumerate([None, "csc", "dense"], 1):
        assert_ranges(path, factor * MATRIX, RANGES[:2], layer=layer)
    before, a = contents(tmp_path), nd.asarray(-MATRIX)
    for added, options, error, cause in [
        (a, {}, FileExistsError, "would be lost"),
        (a, {"layer": "dense"}, FileExistsError, "dense dataset"),
        (a, {"layer": "obs/a"}, ValueError, "no place"),
        (a, {"layer": "X", "append": True}, ValueError, r"call for shape \(7, 5\)"),
        (a.with_fill(1), {"layer": "new"}, ValueError, "fill value 1"),
    ]:
        with pytest.raises(error, match=cause):
            nd.save(path, added, **options)
    assert contents(tmp_path) == before
    for layer in ("X", "new"):
        nd.save(path, a, layer=layer)
    back = anndata.read_h5ad(path) if kind == "h5ad" else anndata.read_zarr(path)
    for got, factor in [(back.X, -1), (back.layers["new"], -1), (back.layers["csc"], 2)]:
        np.testing.assert_array_equal(got.toarray(), factor * MATRIX)


def test_anndata_opens_our_matrices(tmp_path, anndata, cls):
    for part in (MATRIX[:3], MATRIX[3:]):
        nd.save(path := tmp_path / "a.zarr", sparse_from(part, format=cls.format), append=True)
    np.testing.assert_array_equal(anndata.io.read_elem(zarr.open(path)).toarray(), MATRIX)
    backed = anndata.io.sparse_dataset(zarr.open(path))
    np.testing.assert_array_equal(backed[2:5].toarray(), MATRIX[2:5])
    backed.append(scipy.sparse.csr_matrix(MATRIX))
    assert_same(nd.load(path), np.tile(MATRIX, (2, 1)))


def test_the_layout_of_other_ranks(tmp_path):
    nd.save(tmp_path / "a.zarr", nd.from_coords(([2], [1], [0]), np.float32([7]), (3, 2, 2)))
    group = zarr.open_group(tmp_path / "a.zarr")
    assert {name: x[:].tolist() for name, x in group.arrays()} == {
        "pointers_to_1": [0, 0, 0, 1],
        "indices_1": [1],
        "indices_2": [0],
        "values": [7],
    }
    sparse = {"level_desc": "sparse", "rank": 2, "level": {"level_desc": "element"}}
    custom = group.attrs["binsparse"]["binsparse"]["custom"]
    assert custom == {"level": {"level_desc": "dense", "rank": 1, "level": sparse}}
    assert group.attrs["ndsparse"]["version"] == 1


def test_a_newer_layout_is_refused(path):
    nd.save(path, a := nd.asarray(MATRIX))
    edit(path, lambda root: root.attrs.update(ndsparse='{"version": 2}'))
    for call in (nd.load, lambda x: nd.save(x, a, append=True)):
        with pytest.raises(ValueError, match=r"version 2.*upgrade"):
            call(path)


def test_other_data_is_never_replaced(path):
    a = nd.asarray(MATRIX)

    def assert_refused(**options):
        before = contents(path.parent)
        with pytest.raises(FileExistsError):
            nd.save(path, a, **options)
        assert contents(path.parent) == before

    path.mkdir()
    (path / "thesis.tex").write_text("mine")
    assert_refused()
    assert_refused(layer="a")
    shutil.rmtree(path)
    nd.save(path, a, layer="runs/first")
    nd.save(path, -a, layer="runs/second")
    for layer in (None, "runs", "runs/first/data", "runs/first/inner"):
        assert_refused(layer=layer)
    nd.save(path, 2 * a, layer="runs/first")
    edit(path, lambda root: root["runs/second"].create_group("notes"))
    assert_refused(layer="runs/second")
    assert_same(nd.load(path, layer="runs/first"), 2 * MATRIX)
    assert_same(nd.load(path, layer="runs/second"), -MATRIX)


def test_a_file_that_h5py_has_open_is_not_changed(tmp_path):
    nd.save(path := tmp_path / "a.h5", a := nd.asarray(MATRIX))
    with h5py.File(path, locking=True):
        with pytest.raises(BlockingIOError, match="open elsewhere"):
            nd.save(path, a, append=True)
        assert_same(nd.load(path), MATRIX)


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("indptr", 2, 10**12, "pointers that rise"),
        ("indptr", 1, -1, "pointers that rise"),
        ("indices", slice(None), 5, "index 5"),
        ("indices", slice(None), -1, "index -1"),
        ("data", None, 3, "but it holds 3"),
        ("indptr", None, 3, "8 pointers"),
    ],
)
def test_damaged_datasets(path, name, place, value, cause):
    nd.save(path, nd.asarray(MATRIX), layer="a")
    if place is None:
        edit(path, lambda root: root["a"][name].resize((value,)))
    else:
        edit(path, lambda root: root["a"][name].__setitem__(place, value))
    with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
        nd.load(path, rows=slice(1, 3))


@pytest.mark.parametrize("name", ["data", "indices", "indptr"])
def test_lost_and_damaged_chunks(tmp_path, name):
    nd.save(path := tmp_path / "a.zarr", nd.asarray(MATRIX))
    chunk = path / name / "c/0"
    chunk.write_bytes(chunk.read_bytes()[:-9] + bytes(9))
    with pytest.raises(ValueError, match=f"'{name}' is damaged"):
        nd.load(path)
    chunk.unlink()
    with pytest.raises(ValueError, match=f"lacks the chunk {name}/c/0"):
        nd.load(path)
    with pytest.raises(ValueError, match=f"lacks the chunk {name}/c/0"):
        nd.save(path, nd.asarray(MATRIX), append=True)
    put(path := tmp_path / "other.zarr", "X", scipy.sparse.csr_array(MATRIX))
    (path / "X" / name / "c/0").unlink()
    with pytest.raises(UserWarning if name == "data" else ValueError, match="lacks the chunk"):
        nd.load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [10**12], "chunks": [1]}, "does not hold"),
        ({"shape": [10**12], "chunks": [10**11]}, "does not hold"),
        ({"chunks": [10**11]}, "far beyond its size"),
        ({"compressor": {"id": "pickle"}}, "pickle"),
        ({"dtype": "<f4"}, "must be integers"),
    ],
)
def test_hostile_metadata(tmp_path, change, cause):
    group = zarr.create_group(path := tmp_path / "a.zarr", zarr_format=2)
    group.attrs.update({"encoding-type": "csr_matrix", "shape": [1, 2]})
    group["indptr"] = np.array([0, change.get("shape", [1])[0]])
    for name in ("indices", "data"):
        group[name] = np.ones(1, np.int32)
        metadata = path / name / ".zarray"
        metadata.write_text(json.dumps(json.loads(metadata.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        nd.load(path)


def test_hostile_notes_and_links(tmp_path):
    nd.save(path := tmp_path / "a.zarr", nd.from_coords(([0], [0]), 1.0, (2**30, 2**30)))
    for split, cause in [((1, 0), "pass n_batch=0"), ((0, 1), "not full"), ((3, 0), "do not fit")]:
        note = {"format": "bcoo", "n_batch": split[0], "n_dense": split[1]}
        edit(path, lambda root: root.attrs.update(ndsparse={"version": 1, "saved_as": note}))  # noqa: B023
        with pytest.raises(ValueError, match=cause):
            nd.load(path)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["loop"] = file
    with pytest.raises(ValueError, match="no matrix"):
        nd.load(path)


def test_a_changed_value_in_hdf5(tmp_path):
    nd.save(path := tmp_path / "a.h5", nd.asarray(np.float32([0, 1234.5])))
    path.write_bytes(path.read_bytes().replace(*(np.float32(x).tobytes() for x in (1234.5, 7))))
    with pytest.raises(ValueError, match="'values' is damaged"):
        nd.load(path)


def test_a_link_into_another_file_is_not_taken_for_one_into_this(tmp_path):
    nd.save(path := tmp_path / "a.h5", a := nd.asarray(MATRIX), layer="runs/a")
    edit(path, lambda root: root.update(more=h5py.ExternalLink("b.h5", "/runs")))
    for call in (nd.load, functools.partial(nd.save, a=a)):
        with pytest.raises(ValueError, match="link into another file"):
            call(path, layer="more/a")
    assert_same(nd.load(path), MATRIX)


def test_lazy_chunks(path, dask_array):
    nd.save(path, nd.asarray(MATRIX, format="bcsr"))
    lazy = nd.load(path, chunks=3, rows=slice(1, None), dtype="int8")
    assert (lazy.shape, lazy.dtype, lazy.chunks) == ((6, 5), np.int8, ((3, 3), (5,)))
    nd.save(path, nd.asarray(MATRIX), append=True)
    block = lazy.blocks[1].compute()
    assert isinstance(block, nd.BCSR)
    assert_same(block, MATRIX[4:].astype("int8"))
    for chunks, counts in [("auto", (1, 1)), ((5, 2), (3, 3)), (((4, 10), -1), (2, 1))]:
        assert nd.load(path, chunks=chunks).numblocks == counts
    nd.save(path, nd.asarray(-MATRIX))
    with pytest.raises(ValueError, match="replaced after"):
        lazy.blocks[0].compute()


def test_lazy_chunks_are_read_in_another_process(tmp_path, dask_array, x64, monkeypatch):
    want = MATRIX.astype("d") / 7
    nd.save(tmp_path / "a.zarr", nd.asarray(want))
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        lazy = nd.load("a.zarr", chunks=4)
    task = pickle.dumps(lazy.dask[lazy.name, 1, 0])
    code = "import pickle, sys; f, x = pickle.load(sys.stdin.buffer); print(f(x).data.tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code], input=task)
    assert json.loads(printed) == want[4:][want[4:] != 0].tolist()


@pytest.mark.parametrize("chunks", [(3, -1, -1), (3, 2, 1), (-1, -1, 1)], ids=str)
def test_saving_a_dask_array(path, dask_array, chunks, small_slabs):
    lazy = dask_array.from_array(CUBE, chunks).map_blocks(nd.asarray, meta=CUBE[:0])
    nd.save(path, lazy)
    nd.save(path, nd.load(path, chunks=3), append=True)
    assert_ranges(path, np.tile(CUBE, (2, 1, 1)), [slice(None), slice(3, 5)])
    assert list(path.parent.iterdir()) == [path]


def test_a_dask_array_of_unknown_sizes_or_bad_chunks(path, dask_array):
    dense = dask_array.from_array(MATRIX, (3, -1))
    nd.save(path, dense[dense[:, 0] != 0])
    for make, cause in [
        (lambda x: nd.asarray(x).with_fill(len(x)), "chunks have 3.0 and 1.0"),
        (lambda x: nd.asarray(x, "int32" if len(x) == 1 else None), "differ in dtype"),
        (lambda x: nd.asarray(x[:, : len(x)]), r"has shape \(1, 1\)"),
    ]:
        with pytest.raises(ValueError, match=cause):
            nd.save(path, dense.map_blocks(make, meta=MATRIX[:0]))
    assert_same(nd.load(path), MATRIX[MATRIX[:, 0] != 0])
