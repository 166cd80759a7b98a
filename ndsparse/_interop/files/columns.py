"""Which columns of a table hold the coordinates, and which the values."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

_NODE = "( ?node)?( ?(id|index))?"
_ROLES = {
    "source": f"(source|src|from|start node|row|i|u){_NODE}|node ?1",
    "target": f"(target|dst|dest|destination|to|end node|col|column|j|k|v){_NODE}|node ?2",
    "weight": "(edge )?(weights?|w|values?|val|data|count|rating|score)",
    "row name": r"unnamed: \d+|index level \d+",
    "other": "(edge )?(id|index|label|type|name)|(note|remark|comment)s?|"
    "(unix ?)?(date ?)?time ?(stamp)?|ts?|date|year",
}


def _plain(name: str) -> str:
    return name.lower().replace("_", " ").strip()


def role_of(name: str) -> str | None:
    return next((role for role, x in _ROLES.items() if re.fullmatch(x, _plain(name))), None)


def is_header(names: list[str], coords: Any, weights: Any) -> bool:
    """Whether they hold the names that the caller asks for, or a source and a target."""
    asked = {_plain(x) for x in (*(coords or ()), weights) if isinstance(x, str)}
    if asked and asked <= set(map(_plain, names)):
        return True
    # A title may say "from" and "to" as well.
    is_prose = {"from", "to"} <= set(map(_plain, names)) and "from to" not in _plain(
        " ".join(names)
    )
    return {"source", "target"} <= set(map(role_of, names)) and not is_prose


def _position(column: Any, names: list[str], width: int) -> int:
    if isinstance(column, str):
        places = [i for i, name in enumerate(names) if _plain(name) == _plain(column)]
    else:
        places = [i for i in range(width) if column in (i, i - width)]
    if len(places) != 1:
        raise ValueError(f"it has no single column {column!r}")
    return places[0]


def choose(names: list[str], width: int, coords: Any, weights: Any) -> tuple[list[int], list[int]]:
    """The positions of the coordinates, and that of the values, if any. `names` may be empty."""
    roles = list(map(role_of, names)) or ["source", "target", *[None] * (width - 2)][:width]
    if names and not names[0]:
        roles[0] = "row name"
    is_chosen = not (weights is None or isinstance(weights, bool))
    values = [_position(weights, names, width)] if is_chosen else []
    having = lambda *wanted: [i for i, x in enumerate(roles) if x in wanted and i not in values]
    nodes = having("source") + having("target")
    if coords is not None:
        nodes = [_position(column, names, width) for column in coords]
    elif not len(having("source")) == len(having("target")) == 1:
        # Names that say nothing are nodes only if they come first, and no others could be.
        nodes = having(None, "source", "target")
        first = next((i for i, role in enumerate(roles) if role != "row name"), 0)
        if nodes != [first, first + 1] or roles[first] == "target" or roles[first + 1] == "source":
            raise ValueError("the columns do not say which hold the nodes")
    if not nodes or len({*nodes, *values}) != len(nodes + values):
        raise ValueError("coords= must name some columns, and none of them may serve twice")
    if values or weights is False:
        return nodes, values
    named, unknown = ([i for i in having(role) if i not in nodes] for role in ("weight", None))
    if weights is None and not named and (coords is not None or not unknown):
        return nodes, []
    if len(values := named or unknown) != 1 or (names and not named and weights is None):
        raise ValueError("the columns do not say which holds the weights, if any")
    return nodes, values


@contextlib.contextmanager
def advising(names: list[str], first_row: list[str]) -> Iterator[None]:
    """Add a list of the columns to an error, and a call that chooses among them."""
    try:
        yield
    except ValueError as error:
        useful: list[Any] = [x for x in names if x and role_of(x) not in ("row name", "other")]
        if len(useful) < 2 or "?" in names:
            useful = list(range(len(names or first_row)))
        listed = f"are {names}" if names else f"start with {first_row}"
        raise ValueError(
            f"{error}. Its columns {listed}: "
            f"choose by name or position, as in load(path, coords={tuple(useful[:2])}, weights="
            f"{[*useful[2:], False][0]!r}). weights=False gives ones, and skip_lines= skips titles"
        ) from None


def node_axes(names: list[str], nodes: list[int], coords: Any) -> list[int]:
    """The two axes that run over the nodes of one graph, or none."""
    if coords is None or not names:
        return [0, 1] if len(nodes) == 2 else []
    axes = [axis for axis, i in enumerate(nodes) if role_of(names[i]) in ("source", "target")]
    return axes if len(axes) == 2 and not {"row", "i"}.intersection(map(_plain, names)) else []


def shape_of(at: list[Any], alike: list[int], least: dict[int, int]) -> list[int]:
    """Each axis ends at its last entry or its `least` size, and those that are `alike` together."""
    sizes = [max(int(x.max(initial=-1)) + 1, least.get(axis, 0)) for axis, x in enumerate(at)]
    return [max(sizes[i] for i in (alike if axis in alike else [axis])) for axis in range(len(at))]
