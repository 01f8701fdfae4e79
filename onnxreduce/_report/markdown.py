"""Pieces of GitHub's Markdown, in which text from a model stays text and keeps to a budget."""

import re
from collections.abc import Iterable, Sequence

from onnxreduce._report import wording

MESSAGE = 4000
_LIST = 4000
_PARAGRAPH = 2500
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-](?!\d)")
# GitHub would notify @someone, and link #123 and addresses.
_LINK = re.compile(r"[@#](?=\w)|:(?=//)|(?<=www)\.|(?<=GH)-")


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def text(words: str, most: int = _PARAGRAPH) -> str:
    """One line that reads as it is written."""
    escaped = _MARKUP.sub(r"\\\g<0>", wording.line(words, most).strip())
    escaped = _LINK.sub(r"\g<0>&#8203;", escaped)
    return escaped if len(escaped) <= most else escaped[:most].rstrip("\\") + "…"


def title(words: str) -> str:
    """A line with no escapes, which an issue's title would show. Both take code spans."""

    def safe(word: re.Match[str]) -> str:
        is_plain = text(word[0]) == word[0] or word[0] == "+"
        return word[0] if is_plain else "`{}`".format(word[0].replace("`", "'"))

    return re.sub(r"\S+", safe, wording.line(words, _PARAGRAPH).strip()).replace("` `", " ")


def block(lines: str, most: int = MESSAGE) -> str:
    # Indented this far, backticks cannot close the block.
    inner = re.sub(r"(?m)^(?= {0,3}```)", "    ", wording.visible(lines, most))
    return f"```text\n{inner[: most + 1]}\n```"


def folded(label: str, *parts: str) -> str:
    """`label` is our own text. Empty if the parts are."""
    body = paragraphs(*parts)
    return body and f"<details><summary>{label}</summary>\n\n{body}\n\n</details>"


def bullets(items: Iterable[str]) -> str:
    lines, room = [], _LIST
    for item in items:
        lines.append(f"- {text(item, 800)}")
        room -= len(lines[-1]) + 1
        if room < 0:
            lines[-1] = "- … and more, in report.json."
            break
    return "\n".join(lines)


def fields(rows: wording.Rows) -> str:
    return "\n".join(f"- **{label}**: {text(value, 200)}" for label, value in rows)


def table(head: Sequence[str], rows: Iterable[Iterable[str]], most: int = 180) -> str:
    """`most` is for each cell. Empty without rows."""
    body = [[text(cell, most) for cell in row] for row in rows]
    if not (head and body):
        return ""
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
