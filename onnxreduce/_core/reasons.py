"""The part of a runtime's error message that says what is wrong, for a title or a table."""

import re
import textwrap

_SOURCE_LINE = re.compile(
    r"(?: In \w+ at |\bat )?[\w./\\-]+\.(?:cc|cpp|cu|h|hpp)(?::\d+|\(\d+\)):?"
)
_FUNCTION = re.compile(
    r"(?:(?:virtual|static|const|void|bool|auto|\w+::[\w:<>]+)[&*]* )*"
    r"\w+::[\w:<>~]+\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? "
)
_CLAUSE_END = re.compile(r"(?<=:) ")
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z-]*[.,:!]?")
_LABEL = re.compile(r"(?:Assertion failed|Fail|Status Message):")
_LONGEST = 400


def reason(message: str) -> str:
    """Without source lines and C++ signatures, nor the codes and places that come before it.

    The reason can stand anywhere in what is left, so only a very long text is cut, at its end.
    """
    text = " ".join(message[: 20 * _LONGEST].split())
    clauses = _CLAUSE_END.split(" ".join(_FUNCTION.sub("", _SOURCE_LINE.sub("", text)).split()))
    first_sentence = next((n for n, each in enumerate(clauses) if _is_sentence(each)), 0)
    is_code = [
        _plain_words(each) < len(each.split()) or bool(_LABEL.fullmatch(each))
        for each in clauses[:first_sentence]
    ]
    start = max((number + 1 for number, each in enumerate(is_code) if each), default=0)
    gist = " ".join(clauses[start:])
    if gist.count(")") > gist.count("("):
        gist = gist.removesuffix(")")
    first, *rest = textwrap.wrap(gist, _LONGEST, break_on_hyphens=False) or [text[:_LONGEST]]
    return f"{first} ..." if rest else first


def _is_sentence(clause: str) -> bool:
    """In a failed assertion, the condition is the reason."""
    return _plain_words(clause) >= 3 or " failed." in clause


def _plain_words(clause: str) -> int:
    return sum(bool(_PLAIN_WORD.fullmatch(word)) for word in clause.split())
