"""An error message without its names and numbers, so that it survives cutting the model."""

import re
from collections.abc import Set

_BRACKETED = re.compile(r"ForeignNode\[.*\]|\(Unnamed Layer\* \d+\)( \[\w+\])?")
_QUOTED = re.compile(r"(?<!\w)'([^']*)'|\"([^\"]*)\"")
_WORD = re.compile(r"[^\s'\"()\[\]{},;]+")
_NUMBER = re.compile(r"0x[0-9a-fA-F]+|-?\d+(\.\d+)?(e[-+]?\d+)?")
# Shapes of any rank, and fused layers of any length, must read alike.
_RUN_OF_BLANKS = re.compile(r"#(?:[\s,x+*'\"()\[\]{}:.-]*#)+")
_LONGEST = 300


def signature(message: str, names: Set[str]) -> str:
    def blank_quoted(match: re.Match[str]) -> str:
        return "#" if (match[1] or match[2]) in names else match[0]

    def blank_word(match: re.Match[str]) -> str:
        word = match[0]
        is_name = word in names or word.strip(".:") in names or "/" in word or "\\" in word
        return "#" if is_name or _extends_a_name(word, names) else _NUMBER.sub("#", word)

    text = _QUOTED.sub(blank_quoted, _BRACKETED.sub("#", message.strip()[: 20 * _LONGEST]))
    text = _WORD.sub(blank_word, " ".join(text.split()))
    return _RUN_OF_BLANKS.sub("#", re.sub(r"['\"]#['\"]", "#", text))[:_LONGEST]


def _extends_a_name(word: str, names: Set[str]) -> bool:
    """Runtimes name what they derive by adding to a name: `conv1_token_3`, `x.quantized`."""
    return any(word[: cut.start()] in names for cut in re.finditer(r"[_.:]", word))
