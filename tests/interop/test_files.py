"""Matrix Market, FROSTT, Binsparse and .npz files."""

import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from helpers import assert_same, dense_values, layouts, sparse_from, to_numpy
from real_data import samples

import ndsparse as nd

FIXTURES = Path(__file__).parents[1] / "fixtures"
MATRIX = dense_values((4, 6)) / np.float32(7)
CUBE = dense_values((2, 4, 3), seed=1)
BANNER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


@pytest.fixture
def path(request, tmp_path):
    if request.param.endswith(".h5"):
        pytest.importorskip("h5py")
    return tmp_path / f"array{request.param}"


def each_path(*extensions):
    return pytest.mark.parametrize("path", extensions, indirect=True)


def refused(path, cause):
    return pytest.raises(ValueError, match=f"{re.escape(path.name)}.*{cause}")


@each_path(".mtx", ".MTX.GZ", ".mtx.bz2", ".mm.xz", ".tns", ".tns.gz", ".npz", ".bsp.h5")
@pytest.mark.filterwarnings("error")
def test_round_trip_is_exact(path, cls):
    dense = np.pad(MATRIX, (0, 1))
    dense[0, :3] = np.inf, np.nan, 1e-30
    nd.save(path, sparse_from(dense, format=cls.format))
    back = nd.load(path)
    assert back.dtype == np.float32
    np.testing.assert_array_equal(to_numpy(back), dense)
    assert list(path.parent.iterdir()) == [path]


@each_path(".mtx", ".tns", ".npz", ".h5")
def test_64_bit_round_trip(path, x64):
    for value in (2**62 + 1, np.uint64(2**64 - 1), np.pi):
        nd.save(path, nd.BCOO((np.array([value]), [[2**40, 1]]), shape=(2**41, 3)))
        back = nd.load(path)
        assert (back.data.tolist(), back.indices.tolist()) == ([value], [[2**40, 1]])
    with jax.enable_x64(False), refused(path, "jax_enable_x64"):
        nd.load(path)


@each_path(".mtx", ".tns", ".npz", ".h5")
@pytest.mark.parametrize("dtype", ["bool", "int8", "complex64", "bfloat16"])
def test_dtypes_are_kept_widened_or_refused(path, dtype):
    dense = dense_values((4, 6), jnp.dtype(dtype))
    if (path.suffix, dtype) in [(".tns", "complex64"), (".h5", "bfloat16")]:
        with pytest.raises(ValueError, match=f"{dtype}.*use .npz"):
            nd.save(path, sparse_from(dense))
        return
    nd.save(path, sparse_from(dense))
    widened = {"bool": np.int32, "int8": np.int32, "bfloat16": np.float32}
    assert_same(nd.load(path), dense, dtype=widened.get(dtype) if path.suffix == ".mtx" else None)


@each_path(".mtx", ".tns", ".npz", ".h5")
def test_arrays_without_entries(path):
    for shape in [(3, 4), (0, 4)]:
        nd.save(path, nd.zeros(shape, np.int32))
        back = nd.load(path)
        assert (back.shape, back.dtype, back.nse) == (shape, np.int32, 0)


@each_path(".tns", ".h5")
def test_other_ranks(path):
    nd.save(path, sparse_from(CUBE[0, 0]))
    assert_same(nd.load(path), CUBE[0, 0])
    nd.save(path, sparse_from(CUBE, 1, 1))
    back = nd.load(path, format="bcsr", n_batch=1)
    assert (back.format, back.n_batch) == ("bcsr", 1)
    assert_same(back, CUBE)


@each_path(".mtx", ".tns", ".h5")
def test_fill_values_are_kept_or_refused(path):
    a = sparse_from(MATRIX).with_fill(np.nan)
    if path.suffix == ".h5":
        nd.save(path, a)
        assert_same(nd.load(path), a)
    else:
        with pytest.raises(ValueError, match="no fill value"):
            nd.save(path, a)


@pytest.mark.parametrize("layout", layouts(3), ids=str)
def test_npz_keeps_everything(tmp_path, layout):
    a = sparse_from(CUBE, *layout).with_fill(5)
    nd.save(tmp_path / "a.npz", a)
    back = nd.load(tmp_path / "a.npz")
    assert jax.tree.structure(back) == jax.tree.structure(a)
    assert_same(back, a)
    assert not np.isnan(back.data).any()


def version_1_array():
    data = np.array([[1, 2, 3, 0], [4, 5, 6, 0]], np.float32)
    a = nd.BCSR((data, [[0, 2, 1, 3]], [[0, 2, 3]]), shape=(2, 2, 3))
    return a.with_fill(np.array([0, -1]))


def test_version_1_stays_readable_and_is_what_we_write():
    old = nd.load(FIXTURES / "version1.npz")
    assert jax.tree.structure(old) == jax.tree.structure(version_1_array())
    assert to_numpy(old).tolist() == [[[1, 0, 2], [0, 3, 0]], [[4, -1, 5], [-1, 6, -1]]]
    nd.save_npz(file := io.BytesIO(), old)
    with np.load(io.BytesIO(file.getvalue())) as new, np.load(FIXTURES / "version1.npz") as kept:
        np.testing.assert_equal(dict(new), dict(kept))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ndsparse_version": 2}, "version 2.*upgrade"),
        ({"shape": [10**12, 2, 3]}, "do not fit"),
        ({"indptr": [[0, 9, 3]]}, "must not decrease"),
        ({"data": np.array([{}], object)}, "pickle"),
        ({"indptr": None}, "lacks 'indptr'"),
    ],
)
def test_damaged_npz(tmp_path, change, cause):
    with np.load(FIXTURES / "version1.npz") as archive:
        members = {key: x for key, x in (dict(archive) | change).items() if x is not None}
    np.savez(path := tmp_path / "damaged.npz", **members)
    with refused(path, cause):
        nd.load(path)


def test_npz_member_that_claims_an_absurd_size(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**15,)}
    path = tmp_path / "absurd.npz"
    with zipfile.ZipFile(path, "w") as archive, archive.open("ndsparse_version.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with refused(path, "allocate"):
        nd.load(path)


@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "dia", "3-d"])
def test_npz_of_scipy(tmp_path, name):
    dense, name = (CUBE, "coo") if name == "3-d" else (MATRIX, name)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array(dense).asformat(name))
    assert_same(nd.load(tmp_path / "a.npz"), dense)


@pytest.mark.parametrize("name", ["coo", "gcxs"])
def test_npz_of_pydata(tmp_path, name):
    pydata = pytest.importorskip("sparse")
    for dense in (CUBE + 1, CUBE[0] + 1, CUBE[0, 0] + 1):
        theirs = pydata.COO.from_numpy(dense, fill_value=1).asformat(name)
        pydata.save_npz(tmp_path / "a.npz", theirs)
        assert_same(back := nd.load_npz(tmp_path / "a.npz"), dense)
        assert back.fill_value == 1


def test_save_npz_adds_the_extension(tmp_path):
    nd.save_npz(tmp_path / "a", sparse_from(MATRIX), compressed=False)
    assert_same(nd.load(tmp_path / "a.npz"), MATRIX)


def test_npz_is_compressed_on_request(tmp_path):
    for options, method in [({}, zipfile.ZIP_STORED), ({"compressed": True}, zipfile.ZIP_DEFLATED)]:
        nd.save(path := tmp_path / "a.npz", sparse_from(MATRIX), **options)
        with zipfile.ZipFile(path) as archive:
            assert {x.compress_type for x in archive.infolist()} == {method}
        assert_same(nd.load(path), MATRIX)
    with pytest.raises(ValueError, match=r"add \.gz"):
        nd.save(tmp_path / "a.mtx", sparse_from(MATRIX), compressed=True)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(file, **members):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    nd.save(path := tmp_path / "a.npz", sparse_from(MATRIX))
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match=r"No space.*a\.npz"):
        nd.save(path, sparse_from(CUBE))
    assert list(tmp_path.iterdir()) == [path]
    assert_same(nd.load(path), MATRIX)


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.mtx"):
        nd.load(tmp_path / "absent.mtx")
    with pytest.raises(FileNotFoundError, match=r"a\.npz"):
        nd.save(tmp_path / "absent" / "a.npz", sparse_from(MATRIX))
    (tmp_path / "a.xlsx").write_bytes(b"PK")
    with refused(tmp_path / "a.xlsx", r"\.mtx.*pandas"):
        nd.load(tmp_path / "a.xlsx")


@each_path(".mtx", ".tns", ".mtx.gz", ".tns.bz2", ".mtx.xz", ".npz", ".h5")
@pytest.mark.filterwarnings("error")
def test_no_truncation_goes_unnoticed(path):
    nd.save(path, sparse_from(MATRIX))
    whole = path.read_bytes()
    for length in range(0, len(whole), 1 + len(whole) // 250):
        if path.suffix == ".tns" and length == whole.index(b"\n") + 1:
            continue  # One whole line is a valid file, and the count follows on the next.
        path.write_bytes(whole[:length])
        with pytest.raises((ValueError, UserWarning), match=re.escape(path.name)):
            nd.load(path)


@pytest.mark.parametrize(
    "restyle",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n  "),
        lambda text: text.replace("\n", "\n{comment} caf\xe9 1 2 3\n"),
        lambda text: text.replace(" ", " \t"),
        lambda text: "\ufeff" + text,
        str.upper,
        str.lower,
    ],
)
@each_path(".mtx", ".tns")
def test_style_changes_nothing(path, restyle):
    nd.save(path, sparse_from(dense := np.pad(MATRIX, (0, 1))))
    text = restyle(path.read_text()).format(comment="%" if path.suffix == ".mtx" else "#")
    path.write_bytes(text.encode())
    np.testing.assert_array_equal(to_numpy(nd.load(path)), dense)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.mtx", BANNER + "2 2 2\n1 1 1,5\n2 2 1\n", "line 3 .*'1 1 1,5'"),
        ("a.mtx", BANNER + "2 2 1\n1 1 1.5Q2\n", "line 3"),
        ("a.mtx", BANNER + "2 2 1\n1 1 1 2\n", "line 3"),
        ("a.mtx", BANNER + "2 2 1\n1.5 1 1\n", "line 3"),
        ("a.mtx", BANNER + "2 2 1\n0 1 1\n", "index 0 .*from 1 to 2"),
        ("a.mtx", BANNER + "2 2 1\n1 3 1\n", "index 3"),
        ("a.mtx", BANNER + "2 2 1\n1 1 1\n2 2 1\n", "1 entries, but 2 follow"),
        ("a.mtx", BANNER + f"2 2 {10**18}\n1 1 1\n", "but 1 follow"),
        ("a.mtx", BANNER + f"{10**30} 2 1\n1 1 1\n", "does not fit"),
        ("a.mtx", BANNER + "-2 2 0\n", "line 2"),
        ("a.mtx", BANNER.replace("coordinate", "array") + "999999 999999\n1\n", "but 1 follow"),
        ("a.mtx", BANNER.replace("real", "quaternion"), "in place of 'quaternion'"),
        ("a.mtx", BANNER.replace("general", "symmetric") + "2 3 0\n", "not square"),
        ("a.mtx", BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n", "both sides"),
        ("a.mtx", "1 1 1\n", "banner"),
        ("a.tns", "1 1 1 1\n1 1 1\n", "line 2"),
        ("a.tns", "0 1 1\n", "index 0"),
        ("a.tns", "1:1:1\n", "spaces"),
        ("a.tns", "# ndsparse shape=2 entries=1 dtype=int8\n1 300\n", "300 does not fit"),
        ("a.npz", "text", "no zip archive"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, text, cause):
    (path := tmp_path / name).write_text(text)
    with refused(path, cause):
        nd.load(path)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.coo_array])
def test_matrix_market_of_scipy(tmp_path, store, symmetry):
    x = dense_values((4, 4), np.complex64)
    dense = x + {"symmetric": x.T, "skew-symmetric": -x.T, "hermitian": x.conj().T}.get(symmetry, 0)
    scipy.io.mmwrite(tmp_path / "a.mtx", store(dense), symmetry=symmetry)
    assert_same(nd.load(tmp_path / "a.mtx"), dense)


def test_plain_frostt(tmp_path):
    (path := tmp_path / "a.tns.gz").write_bytes(gzip.compress(b"2 1 3 1.5\n1 1 1 2\n2 1 3 1\n"))
    assert to_numpy(nd.load(path)).tolist() == [[[2, 0, 0]], [[0, 0, 2.5]]]
    assert nd.load(path, shape=(5, 5, 5)).shape == (5, 5, 5)
    with refused(path, "index 3"):
        nd.load(path, shape=(2, 2, 2))


def write_binsparse(h5py, path, datasets, **descriptor):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs["binsparse"] = json.dumps({"binsparse": {"version": "0.1"} | descriptor})
    return path


def test_binsparse_structure_and_iso_values(h5py, tmp_path):
    datasets = {"pointers_to_1": np.uint64([0, 0, 1]), "indices_1": np.uint64([0]), "values": [7]}
    options = {"format": "CSR", "shape": [2, 2], "data_types": {"values": "iso[int64]"}}
    path = write_binsparse(
        h5py, tmp_path / "a.h5", datasets, structure="skew_symmetric_lower", **options
    )
    assert to_numpy(nd.load(path)).tolist() == [[0, -7], [7, 0]]
    for change, cause in [
        ({"shape": [10**15, 2]}, "pointers"),
        ({"format": "DMAT", "shape": [10**9, 10**9]}, "holds 1"),
        ({"number_of_stored_values": 10**15}, "announces"),
        ({"version": "2.0"}, "version 2.0"),
        ({"format": "COO"}, "lacks the dataset 'indices_0'"),
    ]:
        with refused(path, cause):
            nd.load(write_binsparse(h5py, path, datasets, **options | change))


def test_binsparse_in_an_npz(tmp_path):
    types = {"values": "float32", "fill_value": "float32"}
    descriptor = {"version": "0.1.0", "format": "CVEC", "shape": [3], "data_types": types}
    header = json.dumps({"binsparse": descriptor | {"fill": True}})
    np.savez(tmp_path / "a.npz", binsparse=header, indices_0=[1], values=[7.0], fill_value=[2.0])
    assert to_numpy(nd.load(tmp_path / "a.npz")).tolist() == [2, 7, 2]


def test_the_binsparse_that_we_write(h5py, tmp_path):
    """The reference implementation needs a three-part version, and the type of every dataset."""
    nd.save(tmp_path / "a.h5", nd.BCSR(([1 + 2j], [2], [0, 0, 1]), shape=(2, 3)).with_fill(5))
    with h5py.File(tmp_path / "a.h5") as file:
        datasets = {name: dataset[()].tolist() for name, dataset in file.items()}
        descriptor = json.loads(file.attrs["binsparse"])["binsparse"]
    assert datasets == {
        "pointers_to_1": [0, 0, 1],
        "indices_1": [2],
        "values": [1, 2],
        "fill_value": [5, 0],
    }
    assert descriptor == {
        "version": "0.1.0",
        "format": "CSR",
        "shape": [2, 3],
        "number_of_stored_values": 1,
        "fill": True,
        "data_types": {"pointers_to_1": "int64", "indices_1": "int32"}
        | dict.fromkeys(["values", "fill_value"], "complex[float32]"),
    }


def test_binsparse_custom_levels(h5py, tmp_path):
    stored = scipy.sparse.csr_array(CUBE.transpose(1, 2, 0).reshape(12, 2))
    datasets = {"pointers_to_2": stored.indptr, "indices_2": stored.indices, "values": stored.data}
    level = {"level_desc": "sparse", "rank": 1, "level": {"level_desc": "element"}}
    custom = {"transpose": [1, 2, 0], "level": {"level_desc": "dense", "rank": 2, "level": level}}
    options = {"format": "custom", "shape": CUBE.shape, "data_types": {"values": "float32"}}
    path = write_binsparse(h5py, tmp_path / "a.h5", datasets, custom=custom, **options)
    assert_same(nd.load(path), CUBE)


@pytest.mark.parametrize("chunks", [None, (1024,)])
def test_binsparse_dataset_that_was_never_written(h5py, tmp_path, chunks):
    options = {"format": "DVEC", "shape": [10**12], "data_types": {"values": "float32"}}
    path = write_binsparse(h5py, tmp_path / "a.h5", {}, **options)
    with h5py.File(path, "a") as file:
        file.create_dataset("values", (10**12,), "f4", chunks=chunks)
    with refused(path, "does not hold"):
        nd.load(path)


# The samples that SciPy refuses, and those that break the symmetry which they declare.
BEYOND_SCIPY = {
    "windows_newlines.mtx": np.eye(3),
    "vector_array.mtx": [101.0, 202, 0, 404],
    "vector_coordinate.mtx": [101.0, 202, 0, 404],
    "permissive_lines_indented.mtx": [[1.0]],
    "foo.mtx": [11, 12, 13, 14],
    "bar.mtx": [0, 0, 13, 0, 0, 16, 0, 0, 19],
}
INVALID = {"matrix_coordinate_complex_hermitian.mtx", "matrix_coordinate_real_skew-symmetric.mtx"}


def expected(path):
    if path.name in BEYOND_SCIPY:
        return np.array(BEYOND_SCIPY[path.name])
    return scipy.sparse.coo_array(scipy.io.mmread(path, spmatrix=False)).toarray()


@pytest.mark.parametrize("sample", samples("formats/*/*.mtx*"))
@pytest.mark.filterwarnings("ignore:.*without a line end")
def test_matrix_market_samples(sample):
    if sample.name in INVALID:
        with refused(sample, "diagonal.*row 3"):
            nd.load(sample)
    else:
        assert_same(nd.load(sample), expected(sample))


@pytest.mark.parametrize("sample", samples("formats/binsparse/*.h5"))
def test_binsparse_samples(h5py, sample):
    twin = sample.with_name(sample.name.rpartition("_")[0] + ".mtx")
    assert_same(nd.load(sample), expected(twin))


@pytest.mark.parametrize("sample", samples("matrices/[am]*.mtx.gz"))
def test_real_matrices(sample, x64):
    got, want = nd.load(sample).to_scipy(), scipy.io.mmread(sample, spmatrix=False)
    assert got.nnz == want.nnz and (got != want).nnz == 0


@each_path(".mtx", ".tns")
def test_text_longer_than_one_buffer(path):
    want = scipy.sparse.random_array((300, 300), density=0.1, dtype=np.float32, rng=0)
    nd.save(path, want)
    assert (nd.load(path).to_scipy() != want).nnz == 0
