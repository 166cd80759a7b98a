"""Files as other programs and people write them."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tarfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from real_data import samples

import ndsparse as nd

EDGES = [[0, 1.5, 0], [0, 0, 2], [-3, 0, 0]]
LINKS = np.not_equal(EDGES, 0)
MTX = "%%MatrixMarket matrix coordinate real general\n3 3 3\n1 2 1.5\n2 3 2\n3 1 -3\n"


@pytest.fixture
def load(tmp_path):
    def load(name, text, **options):
        (tmp_path / name).write_bytes(text.encode())
        return nd.load(tmp_path / name, **options).todense().tolist()

    return load


@pytest.mark.parametrize(
    ("name", "text", "options", "want"),
    [
        ("a.txt", "# Nodes: 3\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n2\t0\n", {}, LINKS),
        ("a.edges", "% asym\n1 2 1.5\n2 3 2\n3 1 -3\n", {"index_base": 1}, EDGES),
        (
            "A.CSV",
            "\ufeffMy graph,,\r\n\r\nfrom,to,w\r\n0,1,1.5\r\n,,\r\n1,2,2\r\n2,0,-3\r\n",
            {},
            EDGES,
        ),
        ("a.csv", '"0";"1";"1.5"\r"1";"2";"2"\r"2";"0";"-3"\r', {}, EDGES),
        ("a.csv", ",source,target,weight\n0,0,1,1.5\n1,1,2,2\n2,2,0,-3\n", {}, EDGES),
        ("a.csv", ",a,b\n7,0,1\n8,1,2\n9,2,0\n", {}, LINKS),
        ("a.tsv", "Weight\tTarget\tSource\n1.5\t1\t0\n2\t2\t1\n-3\t0\t2\n", {}, EDGES),
        ("a.csv", "a,b,time,cost\n0,1,9,1.5\n1,2,9,2\n2,0,9,-3\n", {"weights": "cost"}, EDGES),
        ("a.txt", "0 1 9 1.5\n1 2 9 2\n2 0 9 -3\n", {"weights": 3}, EDGES),
        ("a.txt", "0 1 1082040961\n1 2 1082155839\n2 0 7\n", {"weights": False}, LINKS),
        ("a.txt", "0.0 1.0\n", {"shape": (1, 3)}, [[0, 1, 0]]),
        ("a.svm", "+1 2:1.5\n\n-1 qid:4 3:2 # note\n1,2 1:-3E0\n", {}, EDGES),
        ("a", "Title\n1 1:1.5\n0 2:2\n1 0:-3\n", {"kind": "svm", "index_base": 0}, EDGES),
        ("a.svm", "# Column indices are zero-based\n1 1:1.5\n1 2:2\n", {}, EDGES[:2]),
        ("a.svm", "# Column indices are one-based\n1 2:1.5\n1 3:2\n", {}, EDGES[:2]),
        ("a.svm", " \n0,1 1:2\n \n 1:3\n", {}, [[0], [2], [0], [3]]),
        ("a.svm", "2.5 2:1.5\n-1\n", {"layer": "labels"}, [2.5, -1]),
        ("a.tns", "2 3\n3 3\n1 2 1.5\n2 3 2\n3 1 -3\n", {}, EDGES),
        ("a.tns", "2\n3 3\n1 2 1.5\n2 3 2\n3 1 -3\n", {}, EDGES),
        ("a.tns", "2 3\n1 3\n", {}, [3, 3]),
        ("a.tns", "i,j,value\n0,1,1.5\n1,2,2\n2,0,-3\n", {"index_base": 0}, EDGES),
        (
            "a.mtx",
            "Exported today\n" + MTX[1:].replace("real general", "FLOAT general 1"),
            {},
            EDGES,
        ),
        ("a.mtx", MTX.replace("1.5", "+.15D+01").replace(" 2\n", " 2.\n"), {}, EDGES),
        ("a.mtx", MTX.replace(" ", ";"), {}, EDGES),
        (
            "a.mtx",
            MTX.replace("real", "int").replace("1.5", "1e+05"),
            {},
            [[0, 1e5, 0], *EDGES[1:]],
        ),
        ("a.mtx", MTX.replace("general", "symmetric"), {}, EDGES + np.transpose(EDGES)),
    ],
)
def test_text(load, name, text, options, want):
    np.testing.assert_array_equal(load(name, text, **options), want)


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.csv", "alice,bob\nbob,carol\n", {}, "line 2 .*names into numbers"),
        ("a.csv", "0;1;2\n1;2;1,5\n", {}, "line 2 should hold numbers"),
        ("a.csv", "0,1,2\n1,,2\n", {}, "line 2 should hold numbers"),
        ("a.txt", "O 1 2\n1 2 3\n", {}, "line 1 should hold numbers"),
        ("a.txt", "0 1\n\n0.5 2\n", {}, "line 3 should hold numbers"),
        ("a.txt", "0 1 2 3\n", {}, "say which holds the weights"),
        ("a.txt", "0 1\n", {"index_base": 1}, "0"),
        ("a.svm", "1:0.25 2:1.5\n", {}, "line 1 .*label:weight"),
        ("a.svm", "cat 1:2\n1 1:3\n", {}, "line 1 .*'cat'"),
        ("a.svm", "1 1:2\n\n1 3:1\n", {"shape": (2, 2)}, "line 3 .*out of range"),
        ("a.tns", "NA 1 2\n1 1 2\n", {}, "line 1 .*'NA'"),
        ("a.graphml", "<graphml/>", {}, "networkx"),
        ("a.rds", "X", {}, "writeMM"),
        ("a.dat", "0 1\n", {}, "kind="),
        ("a.svm", "1 0:2\n", {}, "pass index_base=0"),
        ("a.svm", "1 1:2\n1 2 3\n", {}, "line 2 should hold a label"),
        ("a.tns", "0 1 2\n", {}, "pass index_base=0"),
        ("a.tns", "3 2\n4 5 6\n1 1 1 1.5\n", {}, "announces 2 entries"),
        ("a.mtx", MTX, {"weights": 2}, "no use for weights="),
        ("a.mtx", MTX.replace("real", "integer"), {}, "line 3 should hold numbers"),
        ("a.mtx", MTX.replace("general", "symmetric").replace("3 1", "2 1"), {}, "on both sides"),
    ],
)
def test_text_that_is_refused(load, name, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(name, text, **options)


@pytest.mark.parametrize(
    "junk", ["1 1 1,5", "1 1 5-3", "1 1 1e", "1 1 1.5.2", "1 1", "1 1 1 1", "1-1 1", "\0"]
)
def test_a_line_that_is_almost_numbers(load, junk):
    with pytest.raises(ValueError, match="line 4"):
        load("a.mtx", MTX.replace("2 3 2", junk))


@pytest.mark.parametrize(
    "name", ["a.txt", "a.mtx.txt", "a.edges", "a.tns", "a.dat", "a", "a.mtx.gz"]
)
def test_a_banner_counts_under_any_name(load, name):
    text = MTX.replace("general", "symmetric")
    np.testing.assert_array_equal(load(name, text), EDGES + np.transpose(EDGES))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("name", ["a.mtx", "a.txt.gz", "a"])
def test_compression_is_told_by_the_first_bytes(tmp_path, name, compress):
    (tmp_path / name).write_bytes(compress(MTX.encode()))
    assert nd.load(tmp_path / name).todense().tolist() == EDGES


@pytest.mark.parametrize(
    ("name", "head", "filler", "limit"),
    [
        ("a.mtx", MTX, "1 1 1\n", "3 entries.*1 KiB"),
        ("a.mtx", MTX, " ", "3 entries.*1 KiB"),
        ("a.mtx", "", "%" * 99 + "\n", "4 MiB"),
        ("a.tns", "# ndsparse shape=2 entries=1 dtype=int8\n", "1 1\n", "1 entries.*1 KiB"),
        ("a.csv", "", "0,1\n", "400 times"),
        ("a.svm", "1 1:1\n", "\n", "400 times"),
    ],
)
def test_12_gb_in_a_small_file_are_refused(tmp_path, name, head, filler, limit):
    piece = gzip.compress(filler.encode() * (12_000_000 // len(filler)))
    (tmp_path / name).write_bytes(gzip.compress(head.encode()) + piece * 1000)
    with pytest.raises(ValueError, match=limit):
        nd.load(tmp_path / name)


def test_binary_files_that_hold_far_more_than_they_declare(tmp_path):
    zeros = np.zeros(2**24 + 2**20, "f")
    (info := tarfile.TarInfo("a.mtx")).size = 12 * 10**9
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(info.tobuf()))
    nd.save(path := tmp_path / "a.npz", nd.asarray(EDGES))
    with np.load(path) as archive:
        members = dict(archive)
    np.savez_compressed(path, **members | {"data": zeros})
    for name in ("a.tar.gz", "a.npz"):
        with pytest.raises(ValueError, match="400 times"):
            nd.load(tmp_path / name)
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        put(file, "a", scipy.sparse.csr_array(EDGES), shape=(3, 3), format="csr")
        del file["a/data"]
        file.create_dataset("a/data", data=zeros, compression="gzip")
    with pytest.raises(ValueError, match="far more than 3"):
        nd.load(tmp_path / "a.h5")


def test_padding_may_pack_very_well(tmp_path):
    nd.save(tmp_path / "a.npz", nd.asarray(EDGES, nse=6 * 10**6), compressed=True)
    assert nd.load(tmp_path / "a.npz").nse == 6 * 10**6


def test_a_file_of_many_pieces(tmp_path):
    matrix = scipy.sparse.random_array((999, 999), density=0.25, rng=0)
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    np.testing.assert_array_equal(
        nd.load(tmp_path / "a.mtx").todense(), matrix.toarray().astype("f")
    )


def test_archives(tmp_path):
    members = {
        "m/README.txt": b"Hello",
        "m/m_b.mtx.gz": gzip.compress(MTX.replace("1.5", "7").encode()),
        "m/m.mtx": MTX.encode(),
    }
    with tarfile.open(path := tmp_path / "m.tar.gz", "w:gz") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    assert nd.load(path).todense().tolist() == EDGES
    assert nd.load(path, member="m_b.mtx.gz")[0, 1] == 7
    with pytest.raises(ValueError, match=r"no single member.*m/m\.mtx"):
        nd.load(path, member="b.mtx")
    assert [x.name for x in tmp_path.iterdir()] == ["m.tar.gz"]


def packed(folder, packing, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            gzip.compress(text.encode()) if ".gz" in name else text.encode()
        )
    return (
        folder / "m"
        if packing == "folder"
        else shutil.make_archive(folder / "a", packing, folder, "m")
    )


@pytest.mark.parametrize("packing", ["folder", "zip", "bztar"])
@pytest.mark.parametrize(
    "files",
    [
        {"m/matrix.mtx.gz": MTX, "m/features.tsv.gz": "g\tG\n", "m/barcodes.tsv.gz": "AA-1\n"},
        {"m/hg19/matrix.mtx": MTX, "m/hg19/genes.tsv": "g\tG\n", "m/._matrix.mtx": ""},
        {"m/out.m": "% asym signed\n1 2 1.5\n2 3 2\n3 1 -3\n", "m/README.txt": "", "m/meta.m": ""},
    ],
    ids=["10x v3", "10x v2", "KONECT"],
)
def test_the_matrix_of_a_folder(tmp_path, packing, files):
    assert nd.load(packed(tmp_path, packing, files)).todense().tolist() == EDGES


@pytest.mark.parametrize("packing", ["folder", "gztar"])
@pytest.mark.parametrize("companion", ["m_b.mtx", "m_coord.mtx", "genes.tsv"])
def test_a_companion_is_read_only_by_name(tmp_path, packing, companion):
    path = packed(tmp_path, packing, {f"m/{companion}": MTX})
    with pytest.raises(ValueError, match=f"{companion}.*member="):
        nd.load(path)
    assert nd.load(path, member=companion).todense().tolist() == EDGES


def test_matlab(tmp_path):
    a, path = scipy.sparse.csc_array(EDGES), tmp_path / "a.mat"
    for variables in [
        {"A": a, "b": np.ones((3, 1)), "note": "text"},
        {"A": np.array(EDGES)},
        {"Problem": {"name": "HB/a", "b": 2 * a, "A": a, "aux": {"c": 3 * a}}},
    ]:
        scipy.io.savemat(path, variables, do_compression=True)
        assert nd.load(path).todense().tolist() == EDGES
    assert nd.load(path, layer="Problem.aux.c")[1, 2] == 6
    for variables in [{"network": a, "group": a}, {"Problem": {"b": a}}]:
        scipy.io.savemat(path, variables)
        with pytest.raises(ValueError, match="layer="):
            nd.load(path)
    path.write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    with pytest.raises(ValueError, match="-v7"):
        nd.load(path)


def harwell_boeing(kind, values, right_hand_side=""):
    extra = int(bool(right_hand_side))
    counts = "".join(f"{n:14}" for n in (3, 1, 1, int(bool(values)), extra))
    lines = ["Title", counts, f"{kind:14}{3:14}{3:14}{3:14}{0:14}", "(4I2) (3I2) (1P,3D8.1)"]
    lines += ["F 1"] * extra + [" 1 3 4 4", " 2 3 3", values, right_hand_side]
    return "\n".join(lines) + "\n"


def test_harwell_boeing(load, tmp_path):
    scipy.io.hb_write(tmp_path / "a.rua", scipy.sparse.csc_array(EDGES))
    assert nd.load(tmp_path / "a.rua").todense().tolist() == EDGES
    lower, reals = np.array([[0, 0, 0], [15, 0, 0], [-3, 2, 0]]), " 1.5D 01-3.0D+00 2.0D+00"
    for text, want in [
        (harwell_boeing("RUA", reals, " 7.0 8.0 9.0"), lower),
        (harwell_boeing("rza", reals), lower - lower.T),
        (harwell_boeing("isa", "15 -3 2"), lower + lower.T),
        (harwell_boeing("psa", ""), lower + lower.T != 0),
    ]:
        np.testing.assert_array_equal(load("a.rb", text), want)
    for text in (harwell_boeing("cua", reals), harwell_boeing("rua", "1.0 2.0")):
        with pytest.raises(ValueError, match=r"hb_read.*Matrix Market"):
            load("a.rb", text)


def put(file, name, matrix, **attributes):
    for buffer in ("data", "indices", "indptr"):
        file.create_dataset(f"{name}/{buffer}", data=getattr(matrix, buffer), compression="gzip")
    file[name].attrs.update(attributes)


def test_single_cell_files(tmp_path):
    h5py, x = pytest.importorskip("h5py"), np.array(EDGES)[:2]
    with h5py.File(path := tmp_path / "cells.h5ad", "w") as file:
        put(
            file,
            "X",
            scipy.sparse.csr_array(x),
            **{"encoding-type": "csr_matrix", "shape": x.shape},
        )
        put(
            file,
            "layers/counts",
            scipy.sparse.csc_array(2 * x),
            h5sparse_format=np.bytes_("csc"),
            h5sparse_shape=x.shape,
        )
        file["layers/scaled"] = 3 * x
    for factor, layer in enumerate([None, "counts", "scaled"], 1):
        np.testing.assert_array_equal(nd.load(path, layer=layer).todense(), factor * x)
    with pytest.raises(ValueError, match=r"\['X', 'counts', 'scaled'\]"):
        nd.load(path, layer="spliced")
    with h5py.File(path := tmp_path / "genes.h5", "w") as file:
        put(file, "GRCh38", scipy.sparse.csc_array(x))
        file["GRCh38/shape"] = x.shape
    np.testing.assert_array_equal(nd.load(path).todense(), x)


@pytest.mark.parametrize("extra", ["matrix/features/id", "GRCh38/barcodes"])
def test_a_square_matrix_of_10x_holds_columns(tmp_path, extra):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        put(file, group := extra.partition("/")[0], scipy.sparse.csc_array(EDGES))
        file[f"{group}/shape"], file[extra] = (3, 3), [b"a", b"b", b"c"]
    assert nd.load(tmp_path / "a.h5").todense().tolist() == EDGES


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("group", ["/", "graphs/a"])
def test_an_hdf5_group_is_never_transposed(tmp_path, format, group):
    def load(x, **attributes):
        with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
            matrix = scipy.sparse.coo_array(x).asformat(format)
            put(file, group, matrix, shape=matrix.shape, **attributes)
        return nd.load(tmp_path / "a.h5").todense().tolist()

    assert load(EDGES, format=format) == load(EDGES, format=np.bytes_(format.upper())) == EDGES
    assert load(EDGES[:2]) == EDGES[:2]
    for attributes in ({}, {"format": "bsr"}):
        with pytest.raises(ValueError, match="CSR or CSC"):
            load(EDGES, **attributes)


@pytest.mark.parametrize(
    ("group", "layer"),
    [
        ("raw.X", "raw/X"),
        ("raw/X", "raw/X"),
        ("obsm/a", "obsm/a"),
        ("obsp/a", "obsp/a"),
        ("layers/a", "a"),
    ],
)
def test_anndata_without_x_gives_the_others_only_by_name(tmp_path, group, layer):
    with pytest.importorskip("h5py").File(path := tmp_path / "a.h5ad", "w") as file:
        put(file, group, scipy.sparse.csr_array(EDGES), h5sparse_format="csr", shape=(3, 3))
    with pytest.raises(ValueError, match=f"no matrix 'X'.*{layer}"):
        nd.load(path)
    assert nd.load(path, layer=layer).todense().tolist() == EDGES


def test_unwritten_chunks_hold_the_fill_value(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5ad", "w") as file:
        file.create_dataset("X", (2, 2), "f4", chunks=(1, 2), fillvalue=3)[0] = 0, 5
    assert nd.load(tmp_path / "a.h5ad").todense().tolist() == [[0, 5], [3, 3]]


@pytest.mark.parametrize(
    ("changes", "datasets", "want"),
    [
        (
            {"format": "DMAT", "number_of_stored_values": 2, "data_types": {"values": "iso[int8]"}},
            {"values": [4]},
            [[4, 4]],
        ),
        (
            {
                "format": "COO",
                "number_of_stored_values": 0,
                "data_types": {"values": "float32", "indices_0": "int32", "indices_1": "int32"},
            },
            {},
            [[0, 0]],
        ),
    ],
)
def test_binsparse_of_other_writers(tmp_path, changes, datasets, want):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file.attrs["binsparse"] = json.dumps({"version": "0.1", "shape": [1, 2], **changes})
        file.update(datasets)
    assert nd.load(tmp_path / "a.h5").todense().tolist() == want


def test_others_read_what_we_write(tmp_path):
    a = nd.asarray(np.uint32([[0, 2**32 - 1, 0], [5, 6, 0]]))
    for name in ("a.mtx", "a.tns"):
        nd.save(tmp_path / name, a)
        assert nd.array_equal(back := nd.load(tmp_path / name), a) and back.dtype == a.dtype
    assert (tmp_path / "a.mtx").read_text().split()[3] == "integer"
    # TACO counts the words of the first line, and reads that many from each.
    lines = [line.split() for line in (tmp_path / "a.tns").read_text().splitlines()]
    assert [words[: len(lines[0])] for words in lines] == [
        ["1", "2", "4294967295"],
        ["2", "1", "5"],
        ["2", "2", "6"],
    ]
    nd.save(tmp_path / "a.tns", a, header=False)
    assert "#" not in (tmp_path / "a.tns").read_text()
    h5py = pytest.importorskip("h5py")
    nd.save(tmp_path / "a.h5", a)
    with h5py.File(tmp_path / "a.h5") as file:
        assert h5py.check_string_dtype(file.attrs.get_id("binsparse").dtype).length


@pytest.mark.parametrize("path", samples("graphs/Email-Enron.txt.gz"))
def test_a_snap_graph(path):
    graph = nd.load(path)
    assert (graph.shape, graph.nnz) == ((36692, 36692), 367662)
