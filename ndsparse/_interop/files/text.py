"""A text file, read in blocks, with its first lines at hand for the header."""

import collections
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

NUMBER = r"(?i:[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[ed][-+]?\d+)?|inf(?:inity)?|nan))"
is_number = re.compile(NUMBER).fullmatch
words_of = re.compile(r'[^\s,;|"]+').findall
_MIB, _AHEAD = 2**20, 256
# No comments: a spreadsheet's errors, colours, and a hashtag that numbers follow in their cells.
_CELL = r"#(?:[A-Z/0]+[!?]|N/A|[\da-fA-F]{6}\b|[a-zA-Z]\w*[,;|\t](?:.*[,;|\t])?\d+[,;|\t]\d)"
# A comment takes a whole line, or follows numbers alone. Elsewhere, # and % are part of a cell.
_NUMBERS = r"(?i:[-+.\dadefin \t,;|]*[\d.fn])"
_COMMENT = re.compile(rf'(?m)^(?:[ \t"]*|({_NUMBERS})(?:[ \t]+|(?=#)))(?!{_CELL})[#%].*')


def _without_comments(text: str) -> str:
    """Their lines stay, so that the others keep their numbers."""
    end = text.find("\n", max(text.rfind("#"), text.rfind("%"), 0)) + 1 or len(text)
    return _COMMENT.sub(r"\1", text[:end]) + text[end:]


class Text:
    """`head` holds the first lines, and `start` is the place there of the first one not read.

    Its last item holds all those that no header has yet come near.
    """

    def __init__(self, reader: TextIO, skipped: int, check: Callable[[], None]) -> None:
        self._reader, self._check = reader, check
        head = self._read(4 * _MIB).removeprefix("\ufeff")
        self.head, self.start = head.split("\n", skipped + _AHEAD), skipped
        self.head[:skipped] = [""] * min(skipped, len(self.head))
        if head[:100].count("\0") > 1:
            raise ValueError(f"it is not {reader.encoding} text: pass encoding=, such as 'utf-16'")
        if len(head) >= 4 * _MIB and not re.search(r"(?m)^[ \t]*+[^#%\s]", head):
            raise ValueError("its header is over the limit of 4 MiB")

    def _read(self, size: int) -> str:
        self._check()
        if block := self._reader.read(size) + self._reader.readline(size):
            self._last_line = block[-200:].rpartition("\n")[2].strip()
        return block.replace("\xa0", " ")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those of the head that hold more than separators and a comment, with their places."""
        for place in itertools.takewhile(lambda i: i < len(self.head), itertools.count(self.start)):
            if place + _AHEAD > len(self.head):
                self.head[-1:] = self.head[-1].split("\n", place + _AHEAD)
            is_plainly_void = self.head[place][:2] in ("", "#", "%", "# ", "% ")
            if not is_plainly_void and words_of(line := _without_comments(self.head[place])):
                yield place, line

    def next_words(self) -> list[str]:
        """Read a line of the head. There are none at its end."""
        place, line = next(self.lines(), (len(self.head) - 1, ""))
        self.start = place + 1
        return words_of(line)

    def search(self, pattern: str, ahead: int = 0) -> Any:
        """In lower case, in the lines that were read and so many more."""
        return re.search(pattern, "\n".join(self.head[: self.start + ahead]).lower(), re.MULTILINE)

    def blocks(self, entries: int | None = None, row: str = "") -> Iterator[str]:
        """The lines not read, without comments.

        They may not be far more than `entries` need, and no comment may match the pattern `row`.
        """
        blocks, size = collections.deque(["\n".join(self.head[self.start :])]), 0
        while block := self._read(_MIB):
            blocks.append(block)
            if entries is not None and (size := size + len(block)) > 16 * _MIB + 1024 * entries:
                raise ValueError(
                    f"it announces {entries} entries, but far more text follows: the limit is "
                    "20 MiB, and 1 KiB for each entry"
                )
        if row:
            self._refuse_comments_like(row, ["\n".join([*self.head[: self.start], ""]), *blocks])
        # Each is freed once it is used.
        return (_without_comments(blocks.popleft()) for _ in range(len(blocks)))

    def _refuse_comments_like(self, row: str, blocks: list[str]) -> None:
        for i, block in enumerate(blocks):
            if "#" not in block and "%" not in block:
                continue
            for line in re.finditer(rf'(?m)^"?[#%]{row}', block):
                if _COMMENT.match(line[0]):
                    number = "".join([*blocks[:i], block[: line.start()]]).count("\n") + 1
                    raise ValueError(f"line {number} may be a row or a comment: remove its mark")

    def error(self, expected: str) -> ValueError:
        """For the line that was read last."""
        found = self.head[self.start - 1].strip()[:80]
        return ValueError(f"line {self.start} should hold {expected}, but reads {found!r}")

    def warn_if_cut(self, name: Any) -> None:
        """A file that stops inside its last number still parses, but to another number."""
        if (last := self._last_line) and _without_comments(last) == last:
            warnings.warn(
                f"{name} stops without a line end after {last!r}: if it was cut short, that value "
                "is wrong; if not, add a line end",
                stacklevel=5,
            )
