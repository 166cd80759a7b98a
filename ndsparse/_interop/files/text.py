"""The lines and words of a text file."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([ed][-+]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
# What a spreadsheet puts between the cells of a row.
SEPARATORS = ";,|"


def is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word))


def before_comment(line: str, comments: str) -> str:
    return re.split(f"[{comments}]", line)[0]


def separator_of(text: str) -> str:
    """The one that leaves only numbers in a line, or else a space: "1 2 1,5" holds a mistake."""
    for separator in SEPARATORS:
        cells = [cell.strip(' \t\r\n"') for cell in text.split(separator)]
        if len(cells) > 1 and all(map(is_number, filter(None, cells))):
            return separator
    return " "


def words_of(line: str, comments: str) -> list[str]:
    """What a line holds before any of the characters that start a comment."""
    text = before_comment(line.lstrip(' \t"'), comments)
    return text.replace(separator_of(text), " ").replace('"', " ").split()


class Lines:
    """The lines of a file, with the place of the last one read, for messages."""

    def __init__(self, content: bytes, name: Any) -> None:
        self.content, self.name = content.removeprefix(codecs.BOM_UTF8), name
        self.number, self.current, self.start, self._end = 0, "", 0, 0

    def __iter__(self) -> Iterator[str]:
        while line := _LINE.match(self.content, self._end):
            self.number, (self.start, self._end) = self.number + 1, line.span()
            # Only titles and comments can hold other text than ASCII, and they are not kept.
            self.current = line[0].decode(errors="replace")
            yield self.current
        self.start = self._end

    def rewind(self) -> None:
        """Read the current line again."""
        self.number, self._end = self.number - (self.start < self._end), self.start

    def next_words(self, comments: str) -> list[str]:
        """The words of the next line that has any before its comment; none at the file's end."""
        return next(filter(None, (words_of(line, comments) for line in self)), [])

    def first_numbers(self, comments: str) -> list[str]:
        """Like `next_words`, but past title lines, which do not start with a number."""
        while (words := self.next_words(comments)) and not re.match(r"[-+.]?\d", words[0]):
            if len(words) > 2 and all(map(is_number, words[1:])):
                raise self.error("numbers, or a title")
        return words

    def error(self, expected: str) -> ValueError:
        found = self.current.strip()[:80]
        return ValueError(f"line {self.number} should hold {expected}, but reads {found!r}")
