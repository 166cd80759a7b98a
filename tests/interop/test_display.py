"""The reprs and spy."""

import base64
import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import dense_values, layouts, sparse_from

import ndsparse as nd

MATRIX = dense_values((4, 6))
CUBE = dense_values((2, 4, 3), seed=1)


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("Agg")
    module = pytest.importorskip("matplotlib.pyplot")
    yield module
    module.close("all")


def inked(ax):
    return ~np.ma.getmaskarray(ax.images[0].get_array())


def thumbnails(pyplot, a):
    found = re.findall(r'base64,([^"]+)', a._repr_html_())
    return [pyplot.imread(io.BytesIO(base64.b64decode(text)))[..., 3] > 0 for text in found]


def test_repr():
    a = sparse_from(np.tri(3, dtype=np.float32), n_batch=1)
    assert repr(a) == "BCOO(float32[3, 3], stored=1..3, nse=5, n_batch=1, n_dense=0, 120 B)"
    assert "fill_value=nan," in repr(a.with_fill(np.nan))
    assert "fill_value=varies," in repr(a.with_fill(jnp.arange(3)))
    rows = sparse_from(np.eye(100, dtype=np.float32), format="bcsr", spare=0)
    assert (
        repr(rows) == "BCSR(float32[100, 100], stored=100, nse=100, n_batch=0, n_dense=0, 1.2 kB)"
    )


def test_repr_leaves_a_transpose_lazy():
    lazy = sparse_from(MATRIX).T
    assert f"[6, 4], stored={np.count_nonzero(MATRIX)}," in repr(lazy)
    assert lazy._held is None


def test_reprs_of_arrays_that_cannot_be_read(cls):
    a, seen = sparse_from(MATRIX, format=cls.format).with_fill(1), []
    jax.eval_shape(lambda traced: seen.append((repr(traced), traced._repr_html_())), a)
    abstract = jax.eval_shape(lambda: a)
    seen.append((repr(abstract), abstract._repr_html_()))
    axes = jax.tree.map(lambda _: 0, a)
    assert "data=0" in repr(axes) and axes._repr_html_() is None
    jax.tree.map(lambda leaf: leaf.delete(), a)
    for text, page in [*seen, (repr(a), a._repr_html_())]:
        assert "float32[4, 6], nse=" in text and page is None


def test_html_states_the_facts():
    page = sparse_from(np.eye(4, dtype=np.float32)).with_fill(2)._repr_html_()
    cells = re.findall(r">([^<>]+)</t[dh]>", page)
    assert cells[0] == "BCOO of float32"
    assert dict(zip(cells[1::2], cells[2::2], strict=True)) == {
        "Shape": "(4, 4)",
        "Split": "sparse (4, 4)",
        "Entries": "4 of 6",
        "Density": "25%",
        "Fill value": "2.0",
        "Memory": "76 B",
    }


def test_thumbnails_show_the_pattern(pyplot, cls):
    dense = dense_values((6, 4, 5))
    a = sparse_from(dense, 1, 0, cls.format)
    np.testing.assert_array_equal(thumbnails(pyplot, a), dense[:4] != 0)
    assert "first 4 of 6" in a._repr_html_()


@pytest.mark.parametrize("layout", layouts(3), ids=str)
def test_every_layout_has_a_thumbnail(pyplot, layout):
    assert all(image.any() for image in thumbnails(pyplot, sparse_from(CUBE, *layout)))
    assert "<img" in sparse_from(CUBE, *layout)._repr_html_()


@pytest.mark.parametrize(("shape", "n_batch"), [((), 0), ((0,), 0), ((3, 0), 0), ((0, 2, 2), 1)])
def test_degenerate_shapes(pyplot, shape, n_batch):
    a = nd.zeros(shape, n_batch=n_batch)
    assert str(list(shape)) in repr(a) and str(shape) in a._repr_html_()
    if shape:
        assert not inked(nd.spy(a).axes[0]).any()


def test_spy_draws_a_panel_for_each_element(pyplot, cls):
    dense = dense_values((2, 3, 4, 5))
    figure = nd.spy(sparse_from(dense, 2, 0, cls.format), max_panels=5)
    np.testing.assert_array_equal(list(map(inked, figure.axes)), dense.reshape(6, 4, 5)[:5] != 0)
    assert figure.axes[4].get_title() == "[1, 1]"
    assert figure.get_suptitle() == "first 5 of 6 batch elements"


def test_spy_projects_onto_chosen_axes(pyplot):
    _, ax = pyplot.subplots()
    assert nd.spy(sparse_from(CUBE), axes=(2, 0), ax=ax) is ax.figure
    np.testing.assert_array_equal(inked(ax), CUBE.any(1).T)


def test_lone_entries_of_a_huge_matrix_reach_the_screen(pyplot):
    n = 2**31 - 1
    a = nd.BCOO(([1.0, 1.0], [[n // 3, n // 2], [n - 1, n - 1]]), shape=(n, n))
    figure = nd.spy(a)
    bins = inked(figure.axes[0])
    assert bins.sum() == 2 and bins[-1, -1]
    figure.canvas.draw()
    x, y = figure.axes[0].transData.transform((n // 2, n // 3)).astype(int)
    near = np.asarray(figure.canvas.buffer_rgba())[::-1][y - 4 : y + 5, x - 4 : x + 5]
    assert near[..., 0].min() < 100


def test_spy_refuses_bad_arguments(pyplot):
    with pytest.raises(TypeError, match="asarray"):
        nd.spy(MATRIX)
    with pytest.raises(ValueError, match="vertical and a horizontal"):
        nd.spy(sparse_from(CUBE), axes=(0, 1, 2))
