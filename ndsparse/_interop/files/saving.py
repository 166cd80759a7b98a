"""Saving into a Zarr store or HDF5 file, and harming nothing else that it holds."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ndsparse._interop.files import groups, pieces, writing
from ndsparse._interop.files.datasets import is_group, member, names_in
from ndsparse._interop.files.errors import reading_from
from ndsparse._interop.files.pieces import Source
from ndsparse._interop.files.replacing import workspace
from ndsparse._interop.files.stores import Place

_OF_AN_ARRAY = re.compile(r"data|indices|indptr|values|fill_value|(indices|pointers_to)_\d+")
# The table whose length each axis of AnnData's matrices has.
_ALIGNED = {
    "X": ("obs", "var"),
    "raw/X": ("obs", "raw/var"),
    "layers/[^/]+": ("obs", "var"),
    "obsm/[^/]+": ("obs", None),
    "varm/[^/]+": ("var", None),
    "obsp/[^/]+": ("obs", "obs"),
    "varp/[^/]+": ("var", "var"),
    "uns/.+": (None, None),
}


class _Target(NamedTuple):
    """The group to write, what it holds now, and in AnnData the sizes that it must have."""

    name: str
    stored: Source | None = None
    is_ours: bool = False
    sizes: tuple[int | None, ...] | None = None


def _is_anndata(group: Any) -> bool:
    return all(x in group and not groups.is_sparse_array(group[x]) for x in ("obs", "var"))


def _length_of(table: Any) -> int:
    index = table[table.attrs["_index"]] if is_group(table) else table
    return (index.get("values", index.get("codes")) if is_group(index) else index).shape[0]


def _in_anndata(anndata: Any, name: str) -> tuple[str, tuple[int | None, ...]]:
    name = name if "/" in name or name == "X" else f"layers/{name}"
    for pattern, tables in _ALIGNED.items():
        if re.fullmatch(pattern, name) and all(x is None or x in anndata for x in tables):
            return name, tuple(x and _length_of(anndata[x]) for x in tables)  # type: ignore[misc]
    raise ValueError(
        f"AnnData has no place for a matrix at {name!r}: pass X, the name of a layer, or a path "
        "such as obsm/peaks or obsp/distances"
    )


def _locate(place: Place, root: Any, parts: list[str]) -> tuple[str, Any, Any]:
    """The full name of the group, what is there now, and the sizes that AnnData calls for."""
    node, sizes, depth = root, None, 0
    while node is not None and depth < len(parts):
        if not is_group(node) or groups.is_sparse_array(node):
            raise FileExistsError(
                f"{place.root / '/'.join(parts[:depth])} is an array, and cannot hold another"
            )
        if sizes is None and _is_anndata(node):
            inner, sizes = _in_anndata(node, "/".join(parts[depth:]))
            parts = [*parts[:depth], *inner.split("/")]
        if (child := member(node, parts[depth])) is None and parts[depth] in names_in(node):
            raise FileExistsError(_in_the_way(place, "/".join(parts[: depth + 1]), "other data"))
        node, depth = child, depth + 1
    return "/".join(parts), node, sizes


def _in_the_way(place: Place, name: str, what: Any) -> str:
    return (
        f"{place.root / name} holds {what}, which is no sparse array and would be lost: choose "
        "another name, add the array to a store with layer=, or delete that first"
    )


def _require_replaceable(place: Place, name: str, node: Any) -> None:
    if node is None:
        return
    if not is_group(node):
        raise FileExistsError(_in_the_way(place, name, "a dense dataset"))
    is_array = groups.is_sparse_array(node)
    if others := [x for x in names_in(node) if not (is_array and _OF_AN_ARRAY.fullmatch(x))]:
        raise FileExistsError(_in_the_way(place, name, others[:10]))


def _inspect(place: Place, append: bool) -> _Target:
    parts = [x for x in f"{place.inner}/{place.layer or ''}".split("/") if x]
    if any(x.startswith(".") or x == "zarr.json" or "\\" in x for x in parts):
        raise ValueError(f"{'/'.join(parts)!r} is no name for a layer")
    path = place.root
    if not place.backend.is_store(path):
        if path.suffix.lower() == ".h5ad":
            raise ValueError(f"cannot write {path}: save adds a layer= to anndata's own .h5ad")
        is_empty = lambda: not (any(path.iterdir()) if place.is_zarr else path.stat().st_size)
        # A whole file gives way to another, whatever it holds, as in every other format.
        is_replaced = not (place.is_zarr or parts or append)
        if path.exists() and not (path.is_dir() == place.is_zarr and (is_replaced or is_empty())):
            raise FileExistsError(_in_the_way(place, "", "other data"))
        return _Target("/".join(parts))
    with contextlib.ExitStack() as stack:
        try:
            root = stack.enter_context(place.backend.reading(path))
        except (OSError, ValueError) as error:
            raise FileExistsError(
                _in_the_way(place, "", f"what cannot be read ({error})")
            ) from error
        name, node, sizes = _locate(place, root, parts)
        if not (append and groups.is_sparse_array(node)):
            _require_replaceable(place, name, node)
            return _Target(name, sizes=sizes)
        with reading_from(place):
            if (stored := groups.stored_in(node)).mark is not None:
                stored.require_sound_end()
        if stored.mark is None:
            _require_replaceable(place, name, node)
        return _Target(name, pieces.of_stored(stored), stored.mark is not None, sizes)


def _require_aligned(target: _Target, whole: Source) -> None:
    if target.sizes is None:
        return
    if len(whole.shape) != 2 or whole.fill:
        raise ValueError(
            f"AnnData holds matrices whose absent entries are zero, not shape {whole.shape} with "
            f"the fill value {whole.fill or 0}"
        )
    if any(x not in (None, size) for x, size in zip(target.sizes, whole.shape, strict=True)):
        raise ValueError(
            f"the tables of this AnnData call for shape {target.sizes} at {target.name}, and it "
            f"would have {whole.shape}"
        )


def _old_pieces(place: Place, name: str) -> Iterator[pieces.Piece]:
    with reading_from(place), place.backend.reading(place.root) as root:
        yield from pieces.read_pieces(groups.stored_in(root[name] if name else root))


def save(place: Place, source_in: Callable[[Path], Source], append: bool) -> None:
    """`source_in` gives the array, and may keep it in the folder that it is passed."""
    backend, path = place.backend, place.root
    with workspace(path) as scratch:
        backend.repair(path)
        target = _inspect(place, append)
        writing.require_storable(whole := (added := source_in(scratch)))
        if target.stored is not None:
            old = target.stored._replace(pieces=_old_pieces(place, target.name))
            whole = pieces.continued(old, added)
        _require_aligned(target, whole)
        if not target.is_ours:
            # Another writer's datasets may be unable to grow, so they are written anew, once.
            is_plain = not (place.is_zarr or target.name)
            with backend.replacement(path, target.name, scratch) as group:
                writing.create(group, whole, is_plain=is_plain, may_grow=append)
        elif added.shape[0]:
            with backend.growing(path, target.name) as group:
                writing.extend(group, groups.stored_in(group), added, whole)
