"""An error message without its names and numbers, so that it survives cutting the model."""

import re
from collections.abc import Set

_BRACKETED = re.compile(
    r"ForeignNode\[.*?\](?=\})|ForeignNode\[.*\]|\(Unnamed Layer\* \d+\)( \[\w+\])?"
)
# The number is all that tells these errors apart. TensorRT's own "Error Code" is spelled out.
_ERROR_NUMBER = re.compile(r"\b(error|failure|status|errno)(?: code(?! \d+:))?[ :=#]+(\d+)\b", re.I)
_POINTWISE = re.compile(r"PWN\([#,+ ]*\)[.:]?")
_QUOTED = re.compile(r"(?<!\w)'([^']*)'|\"([^\"]*)\"")
_WORD = re.compile(r"[^\s'\"()\[\]{},;]+")
_NUMBER = re.compile(r"0x[0-9a-fA-F]+|-?\d+(\.\d+)?(e[-+]?\d+)?")
# Shapes of any rank, and fused layers of any length, must read alike.
_RUN_OF_BLANKS = re.compile(r"#(?:[\s,x+*'\"()\[\]{}:.-]*#)+")
# The parser starts the names of its own layers and tensors with this.
_MADE_UP = "ONNXTRT_"
_LONGEST = 300


def signature(message: str, names: Set[str]) -> str:
    def blank_quoted(match: re.Match[str]) -> str:
        return "#" if (match[1] or match[2]) in names else match[0]

    def blank_word(match: re.Match[str]) -> str:
        word = match[0]
        if word.startswith("\0"):
            return word[1:]
        is_name = word in names or word.strip(".:") in names or "/" in word or "\\" in word
        is_name = is_name or _MADE_UP in word
        return "#" if is_name or _extends_a_name(word, names) else _NUMBER.sub("#", word)

    text = _QUOTED.sub(blank_quoted, _BRACKETED.sub("#", message.strip()[: 20 * _LONGEST]))
    text = _WORD.sub(blank_word, _ERROR_NUMBER.sub("\\1 \0\\2", " ".join(text.split())))
    text, fused = re.sub(r"['\"]#['\"]", "#", text), 1
    while fused:
        text, fused = _POINTWISE.subn("#", text)
    return _RUN_OF_BLANKS.sub("#", text)[:_LONGEST]


def _extends_a_name(word: str, names: Set[str]) -> bool:
    """Runtimes name what they derive by adding to a name: `conv1_token_3`, `x.quantized`."""
    return any(word[: cut.start()] in names for cut in re.finditer(r"[_.:]", word))
