"""What a runtime's error message says: the part that names the cause, and what sort it is."""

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
_INTERNAL = re.compile(r"internal.error|MyelinCheckException|asks for an input", re.I)
_REFUSAL = re.compile(
    r"unsupported|not.?implemented|not (be )?supported|does not support|plugin not found"
    r"|has no runners|only supports?|API Usage Error|must be an? (initializer|constant)"
    r"|inputs to IRecurrenceLayer have different dimensions",
    re.I,
)
_WRONG_SHAPE = re.compile(r"Shape Error \((reshape changes volume|broadcast dimensions must)")
_NO_IMPORTER = re.compile(
    r"no importer|plugin|Op type \S+ is not supported|in check\w+: false", re.I
)


def is_refusal(message: str, stage: str) -> bool:
    """Whether the error says that the runtime lacks something by design, which is no bug."""
    if has_a_wrong_shape(message):
        return False
    return bool(_REFUSAL.search(message)) or (stage == "parse" and not is_internal(message))


def is_internal(message: str) -> bool:
    return bool(_INTERNAL.search(message))


def has_a_wrong_shape(message: str) -> bool:
    """Whether it says that two shapes do not fit, which in a valid model they do."""
    return bool(_WRONG_SHAPE.search(message))


def lacks_a_dequantizer(message: str) -> bool:
    return "add a DQ node" in message


def lacks_the_operator(message: str) -> bool:
    """False if the parser has the operator, and objects only to this use of it."""
    return bool(_NO_IMPORTER.search(message))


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
