"""The text and HTML reprs."""

import base64
import html
import math
import struct
import zlib
from typing import Any

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._interop import host, raster
from ndsparse._jax import lenient

_THUMBNAIL_SIDE = 128
_THUMBNAILS = 4
# A blue that shows on light and dark pages alike.
_INK = (47, 126, 216)


def _is_readable(tree: Any) -> bool:
    """False for tracers, placeholders, donated buffers and shards of other processes."""
    return _jax.is_concrete(tree) and all(
        isinstance(x, np.ndarray | np.generic)
        or (isinstance(x, jax.Array) and not x.is_deleted() and x.is_fully_addressable)
        for x in jax.tree.leaves(tree)
    )


def _has_readable_pattern(a: SparseArray) -> bool:
    return (
        _is_readable((a._buffers.indices, a._buffers.indptr))
        and a._buffers.indices.dtype.kind == "i"
    )


def _memory(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{nbytes} B"


def _stored(a: SparseArray, spec: str = "") -> str | None:
    """The number of entries, or its range over the batch."""
    if not _has_readable_pattern(a):
        return None
    counts = host.stored_mask(a).sum(-1)
    fewest, most = counts.min(initial=a.nse), counts.max(initial=0)
    return f"{fewest:{spec}}..{most:{spec}}" if fewest < most else f"{most:{spec}}"


def _fill(a: SparseArray) -> str | None:
    if a._fill is None:
        return None
    if not _is_readable(a._fill):
        return "?"
    distinct = set(map(str, np.unique(np.asarray(a._fill))))
    return distinct.pop() if len(distinct) == 1 else "varies"


@lenient
def describe(a: SparseArray) -> str:
    name, holder = a.format.upper(), a._base
    try:
        head, memory = f"{a.dtype}{list(a.shape)}", _memory(holder.nbytes)
    except (AttributeError, TypeError, ValueError):
        # JAX fills pytrees with axes, specs and other things that are no arrays.
        return f"{name}({a._held if a._fixed is None else a.tree_flatten()[0]})"
    fields = {
        "stored": _stored(holder),
        "nse": a.nse,
        "n_batch": a.n_batch,
        "n_dense": a.n_dense,
        "fill_value": _fill(holder),
    }
    listed = ", ".join(f"{key}={value}" for key, value in fields.items() if value is not None)
    return f"{name}({head}, {listed}, {memory})"


def _png(opacity: np.ndarray) -> bytes:
    """Written here so that a repr needs no imaging library."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width = opacity.shape
    # Each row starts with its filter type, zero. Palette entry i is the ink at opacity i.
    rows = np.pad(np.rint(opacity * 255).astype(np.uint8), ((0, 0), (1, 0)))
    bodies = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),
        b"PLTE" + bytes(_INK) * 256,
        b"tRNS" + bytes(range(256)),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, bodies))


def _thumbnails(a: SparseArray) -> str:
    frame = raster.frame_of(a, _THUMBNAILS)
    height, width = (round(_THUMBNAIL_SIDE * min(1, r)) for r in (frame.aspect, 1 / frame.aspect))
    # Two screen pixels to a bin, so that a lone entry can be seen.
    counts = raster.count_entries(a, frame, (height // 2, width // 2))
    images = "".join(
        f'<img alt="pattern of stored entries" style="width:{width}px;height:{height}px;margin:0;'
        'image-rendering:pixelated;border:1px solid #8888" '
        f'src="data:image/png;base64,{base64.b64encode(_png(panel)).decode()}">'
        for panel in raster.shades(counts)
    )
    caption = "axis 0" if a.ndim == 1 else "axes {} and {}".format(*frame.axes)
    caption += f"; {frame.omission}" if frame.omission else ""
    return (
        f'<div><div style="display:flex;flex-wrap:wrap;gap:6px">{images}</div>'
        f'<div style="opacity:0.7;font-size:0.85em;margin-top:3px">{caption}</div></div>'
    )


@lenient
def describe_in_html(a: SparseArray) -> str | None:
    """None, which makes a notebook show the text repr, unless the buffers can be read."""
    holder = a._base
    if not (_is_readable(holder) and _has_readable_pattern(holder)):
        return None
    kinds = {"batch": a._batch_shape, "sparse": a._sparse_shape, "dense": a._dense_shape}
    each = " in each batch element" if a.n_batch else ""
    cells = int(host.stored_mask(holder).sum()) * math.prod(a._dense_shape)
    rows = {
        "Shape": a.shape,
        "Split": ", ".join(f"{kind} {shape}" for kind, shape in kinds.items() if shape) or None,
        "Entries": f"{_stored(holder, ',')} of {a.nse:,}{each}",
        "Density": f"{100 * cells / a.size:.3g}%" if a.size else None,
        "Fill value": _fill(holder),
        "Memory": _memory(holder.nbytes),
    }
    cell = 'style="text-align:left;padding:1px 12px 1px 0'
    table = "".join(
        f'<tr><td {cell};opacity:0.7">{label}</td><td {cell}">{html.escape(str(value))}</td></tr>'
        for label, value in rows.items()
        if value is not None
    )
    title = html.escape(f"{a.format.upper()} of {a.dtype}")
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:8px 16px;align-items:flex-start">'
        '<table style="border-collapse:collapse;margin:0">'
        f'<tr><th colspan="2" {cell}">{title}</th></tr>{table}</table>'
        f"{_thumbnails(a) if a.ndim else ''}</div>"
    )
