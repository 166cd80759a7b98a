"""Edge lists and other tables: their columns, their styles, and the lines that errors blame."""

import collections
import csv
import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from real_data import samples

import ndsparse as nd

PLAIN, WEIGHTED = {(4, 5): 1, (5, 6): 1}, {(4, 5): 2.5, (5, 6): 3}


def entries(a):
    stored = a.indices.tolist()[: int(a.nnz)]
    return dict(zip(map(tuple, stored), a.data.tolist(), strict=False))


@pytest.fixture
def load(tmp_path):
    def load(text, name="a.txt", **options):
        (tmp_path / name).write_bytes(text.encode(options.get("encoding", "utf-8")))
        return nd.load(tmp_path / name, **options)

    return load


@pytest.mark.parametrize(
    ("text", "options", "want"),
    [
        ("src dst time\n4 5 1500000011\n5 6 1500000950\n", {}, PLAIN),
        ("# src dst time\n4 5 11\n5 6 95\n", {}, PLAIN),
        ("# My graph over time\n4 5 2.5\n5 6 3\n", {}, WEIGHTED),
        ("id,node1,node2\n0,4,5\n1,5,6\n", {}, PLAIN),
        ("edge_id,start_node,end_node,weight\n0,4,5,2.5\n1,5,6,3\n", {}, WEIGHTED),
        ("Unnamed: 0,user,item,rating\n0,4,5,2.5\n1,5,6,3\n", {}, WEIGHTED),
        ("userId,movieId,rating,timestamp\n4,5,2.5,964982703\n5,6,3,964981247\n", {}, WEIGHTED),
        ("4::5::2.5::978300760\n5::6::3::978302109\n", {"weights": 2}, WEIGHTED),
        ("tail,head,weight\n4,5,2.5\n5,6,3\n", {}, WEIGHTED),
        ('"V1" "V2" "weight"\n"7" 4 5 2.5\n"9" 5 6 3\n', {}, WEIGHTED),
        ("from\tto\n1\t4\t5\n2\t5\t6\n", {}, PLAIN),
        ("a,b,\n4,5,\n5,6,\n", {}, PLAIN),
        ("source,target\n4,5,\n5,6,\n", {}, PLAIN),
        ("Edges, all of them\n4,5,2.5\n5,6,3\n", {}, WEIGHTED),
        ("Flights from Rome to Oslo\n4 5\n5 6\n", {}, PLAIN),
        ("My graph\n4 5 2.5\n5 6 3\n", {}, WEIGHTED),
        ("Graph with 7 nodes and 2 edges\n4 5\n5 6\n", {}, PLAIN),
        ("Table 1\nsource target\n4 5\n5 6\n", {}, PLAIN),
        ("Table 1\n4 5\n5 6\n", {"skip_lines": 1}, PLAIN),
        ("note\tsource\ttarget\n\t4\t5\n\t5\t6\n", {}, PLAIN),
        ('note,source,target\n"a\nb",4,5\n5",5,6\n', {}, PLAIN),
        ("4\t\t5\n5\t\t6\n", {}, PLAIN),
        ("4\t5\n5 6 # the last\n", {}, PLAIN),
        ("4 5 {}\n5 6 {}\n", {}, PLAIN),
        ("4 5 {'a': 1, 'weight': 2.5}\n5 6 {'weight': np.int64(3)}\n", {}, WEIGHTED),
        ("4 5 {'capacity': 2}\n5 6 {}\n", {"weights": False}, PLAIN),
        ("source target weight note\n4 5 2.5 old good friends\n5 6 3 kin\n", {}, WEIGHTED),
        ("source colour target\n4 #ff0000 5\n5 #00ff00 6\n", {"weights": False}, PLAIN),
        ("#news,4,5\n#art,5,6\n", {"coords": (1, 2)}, PLAIN),
        (
            "id, in, out, km\n1, 4, 5, 2.5\n2, 5, 6, 3\n",
            {"coords": ("in", "OUT"), "weights": -1},
            WEIGHTED,
        ),
        ("# a b km\n4 5 2.5\n5 6 3\n", {"weights": "km"}, WEIGHTED),
        ("4.000000000000000000e+00 +5 25D-1\n5 6. 3\n", {}, WEIGHTED),
        ("from\tto\r\n4\t5\r\n5\t6\r\n", {"encoding": "utf-16"}, PLAIN),
        ("4,2.5\n5,3\n", {"coords": 0, "weights": 1}, {(4,): 2.5, (5,): 3}),
        ("2 1\n0 1\n", {"coords": (0, 1)}, {(2, 1): 1, (0, 1): 1}),
    ],
)
def test_columns_that_are_certain(load, text, options, want):
    assert entries(load(text, **options)) == want


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0,1,1500000950\n2,0,1500000011\n", {}, "Unix times"),
        ("source,target,distance\n0,1,2\n", {}, "which holds the weights"),
        ("source,target,\n0,1,2\n", {}, "which holds the weights"),
        ("source target\n0 1 2\n0 2 3\n", {}, "which holds the weights"),
        ("source,target,count,weight\n0,1,2,3\n", {}, "which holds the weights"),
        ("a,b,c\n0,1,2\n", {}, "which hold the nodes"),
        ("id,target\n0,1\n", {}, "which hold the nodes"),
        ("i,j,k,value\n0,1,2,3\n", {}, "which hold the nodes"),
        ("id, in, out, km\n1, 4, 5, 2.5\n", {"weights": "km"}, "which hold the nodes"),
        ("V1 V2\n1 4 5\n2 5 6\n", {}, "which hold the nodes"),
        ("a,b\n0,1\n", {"coords": ("a", "c")}, "no single column 'c'"),
        ("0,1\n", {"coords": (0, 1), "weights": 1}, "twice"),
        ("4 3\n0 1\n1 2\n2 3\n", {}, "line 1 may count"),
        ("4 4 2\n1 2 0.5\n4 3 2\n", {}, "line 1 may count"),
        ("1 2:0.5 7:1\n", {}, "kind='svm'"),
        ("name,source,target\n#1 hit,0,1\nb,1,2\n", {}, "line 2 may be a row or a comment"),
        ('name,source,target\nb,1,2\n"% off",0,1\n', {}, "line 3 may be a row or a comment"),
        ("NA,1\n1,2\n", {}, "line 1 .*'NA'"),
        ("NA NA\n1 2\n", {}, "line 1 .*'NA'"),
        ("#N/A,1\n1,2\n", {}, "line 1 .*'#N/A'"),
        ("New York 1\n1 2\n", {}, "New.*York"),
        ("a,b\nrain,wind\n1,2\n", {}, "line 2 .*'rain'"),
        ("0,1,\n1,2,3\n", {}, "line 1 .*empty"),
        ("0 1 #DIV/0!\n1 2 3\n", {}, "line 1 .*#DIV"),
        ("source\ttarget\tweight\tyear\n0\t1\t\t1998\n", {}, "line 2 .*empty"),
        ('source,target,note\n0,1,"a\n1,2,b\n', {}, "line 2 opens a quote"),
        ('source,target,note\n0,1,"a\n1,2,"b"\n', {}, "line 2 opens a quote"),
        ("id,source,target\n1,0,1\n2,1,2\nTotal,1,3\n", {}, "line 4 looks like a total"),
        ("0 1\n1.23457E+18 1\n", {}, "line 2 .*no exact int64"),
        (f"0 1\n{2**64 - 1} 1\n", {}, "line 2 .*no exact int64"),
        ("0 1\n\n1 -2\n", {}, "line 3 has index -2"),
        ("% sym unweighted\n% 3 3 3\n1 2\n", {}, "announces 3 edges"),
        ("% sym unweighted\n1 2\n0 1\n", {}, "line 3 .*index_base=0"),
    ],
)
def test_nothing_is_guessed(load, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(text, **options)


def test_an_error_lists_the_columns_and_a_call_that_works(load):
    text = "id,in,out,km\n1,4,5,2.5\n2,5,6,3\n"
    with pytest.raises(ValueError, match=r"\['id', 'in', 'out', 'km'\]") as caught:
        load(text)
    call = re.search(r"load\(path, .*?\), .*?\)", str(caught.value))[0]
    assert entries(eval(call, {"load": load, "path": text})) == WEIGHTED


def test_utf_16_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("0\t1\n", "utf-16")
    with pytest.raises(ValueError, match=r"encoding=.*utf-16"):
        nd.load(tmp_path / "a.txt")


@pytest.mark.parametrize("weight", ["2.5", "25D-1"])
@pytest.mark.parametrize("header", ["weight,source,target", "source,target,weight"])
def test_ids_keep_all_64_bits(load, x64, header, weight):
    cells = {"source": str(2**62 + 1), "target": str(2**53 + 1), "weight": weight}
    row = ",".join(map(cells.get, header.split(",")))
    assert entries(load(f"{header}\n{row}\n")) == {(2**62 + 1, 2**53 + 1): 2.5}


def test_shapes(load):
    text = "source,target,time,user\n0,4,2,1\n1,0,0,1\n"
    assert load(text, weights=False).shape == (5, 5)
    assert load(text, coords=("user", "target")).shape == (2, 5)
    graphs = load(text, coords=("time", "source", "target"), n_batch=1)
    assert (graphs.shape, graphs.n_batch) == ((3, 5, 5), 1)
    assert np.argwhere(graphs.todense()).tolist() == [[0, 1, 0], [2, 0, 4]]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("% sym unweighted\n% 2 3 3\n1 2\n2 2\n", [[0, 1, 0], [1, 1, 0], [0, 0, 0]]),
        ("% sym posweighted\n1 2 5\n2 1 5\n", [[0, 5], [5, 0]]),
        ("% sym positive\n1 2 1 1082040961\n2 1 2 1082155839\n", [[0, 3], [3, 0]]),
        ("% asym unweighted\n1 2\n", [[0, 1], [0, 0]]),
        ("% bip unweighted\n% 2 1 3\n1 1 \n1 2 \n", [[1, 1, 0]]),
        ("% sym unweighted\n" + "% A remark\n" * 3 + "2 1\n", [[0, 1], [1, 0]]),
    ],
)
def test_konect(load, text, want):
    assert load(text, "out.club").todense().tolist() == want


def test_an_undirected_graph_in_time(load):
    timed = load("% sym positive\n5 6 1 3\n", coords=("time", "source", "target"))
    assert entries(timed) == {(2, 4, 5): 1, (2, 5, 4): 1}


def test_parquet(tmp_path):
    columns = {"note": ["a", None], "target": [5, 6], "source": [4.0, 5.0], "time": [1, 0]}
    columns |= {"weight": np.int8([2, 3]), "km": [2.5, None], "day": np.zeros(2, "datetime64[s]")}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    a = nd.load(path)
    assert (entries(a), a.dtype, a.shape) == ({(4, 5): 2, (5, 6): 3}, np.int8, (7, 7))
    timed = nd.load(path, coords=["time", 2, 1], weights=False)
    assert entries(timed) == {(1, 4, 5): 1, (0, 5, 6): 1}
    for options, message in [
        ({"weights": "km"}, "row 1 .*empty"),
        ({"coords": ["note", "time"]}, "row 0 .*'a'"),
        ({"coords": ["day", "time"]}, "row 0 .*'1970"),
    ]:
        with pytest.raises(ValueError, match=message):
            nd.load(path, **options)


@st.composite
def saved_tables(draw):
    """The pieces of a file as `csv` writes it, one for each row and one above, and the edges."""
    separator, end = draw(st.sampled_from(",;|\t")), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    names = draw(st.permutations(["source", "target", "weight", "note", "id"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    notes = st.sampled_from(["", "a b", "Route 66", "x,y;z", '5" "a"', "a\nb", "50%", "é #1", "NA"])
    gaps = st.sampled_from(["", "", end, f"  {end}", f"# 1, 2{end}", separator * 4 + end])

    def line(cells):
        csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting).writerow(cells)
        return file.getvalue().removesuffix("\r\n") + end + draw(gaps)

    title = draw(st.sampled_from(["", "\ufeff", f"Report 2024{end}{end}", f"Edges, all{end}"]))
    pieces = [title + line(map(draw(st.sampled_from([str.upper, str.title])), names))]
    nodes = st.integers(0, 20)
    edges = draw(st.lists(st.tuples(nodes, nodes, st.integers(-9, 9)), min_size=1, max_size=5))
    for i, (source, target, weight) in enumerate(edges):
        cells = {"source": source, "target": target, "weight": weight + 0.125, "id": i}
        pieces.append(line([cells.get(name, draw(notes)) for name in names]))
    return pieces, edges


@given(saved_tables())
def test_a_table_reads_the_same_however_it_is_saved(load, table):
    want = collections.Counter()
    for source, target, weight in table[1]:
        want[source, target] += weight + 0.125
    assert entries(load("".join(table[0]))) == want


@given(saved_tables(), st.integers(0, 4), st.sampled_from(["", "1.5x", "#DIV/0!", "1,5;|\t"]))
def test_an_error_blames_the_line_of_its_row(load, table, row, cell):
    pieces, edges = table
    row = 1 + row % len(edges)
    pieces[row] = re.sub(r"-?\d\.\d25|-?\d\.875", cell, pieces[row])
    above = len(re.findall("\r\n|\r|\n", "".join(pieces[:row])))
    with pytest.raises(ValueError, match=f"line {above + 1} "):
        load("".join(pieces))


@given(st.data())
def test_any_runs_of_blanks(load, data):
    edge, gap = st.sampled_from(["", " ", "   ", "\t"]), st.text(" \t", min_size=1, max_size=3)
    words = (["4", "5", "2.5"], ["5", "6", "3"])
    indent, end = data.draw(edge), data.draw(edge)
    lines = [f"{indent}{data.draw(gap).join(x)}{end}\n" for x in words]
    assert entries(load("".join(lines))) == WEIGHTED


@pytest.mark.parametrize("separator", [",", "  "])
def test_a_table_of_many_blocks(load, separator):
    at = np.random.default_rng(0).integers(0, 10**6, (400_000, 2))
    lines = [f"{i}{separator}{j}\n" for i, j in at.tolist()]
    lines[390_000] += "# A remark\n"
    np.testing.assert_array_equal(load("".join(lines)).indices, np.unique(at, axis=0))
    with pytest.raises(ValueError, match="line 400002 "):
        load("".join(lines) + f"1{separator}x\n")


@pytest.mark.parametrize("path", samples("graphs/CollegeMsg.txt.gz"))
def test_messages_in_time(path):
    graph = nd.load(path)
    assert (graph.nnz, graph.sum()) == (20296, 59835)
    assert nd.load(path, coords=("time", "src", "dst")).nnz == 59835 - 37
