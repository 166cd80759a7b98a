"""Files as other programs and people write them."""

import gzip
import io
import json
import tarfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from real_data import samples

import ndsparse as nd
from ndsparse._interop.files import tables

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
        ("a.edges", "% sym\n1 2 1.5\n2 3 2\n3 1 -3\n", {"index_base": 1}, EDGES),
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
        ("a.csv", "alice,bob\nbob,carol\n", {}, "no line of it holds two nodes"),
        ("a.csv", "0;1;2\n1;2;1,5\n", {}, "line 2 should hold numbers"),
        ("a.csv", "0,1,2\n1,,2\n", {}, "line 2 should hold numbers"),
        ("a.txt", "O 1 2\n1 2 3\n", {}, "line 1 should hold numbers"),
        ("a.txt", "0 1\n\n0.5 2\n", {}, "line 3 should hold numbers"),
        ("a.txt", "0 1 2 3\n", {}, "say which holds the weights"),
        ("a.txt", "0 1\n", {"index_base": 1}, "0"),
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
def test_the_native_parser_takes_only_plain_lines(junk):
    columns = tables.Columns(2, np.float64, 1)
    assert tables._parse_plain(b"1 1 1\n" + junk.encode(), 0, columns) is None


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
