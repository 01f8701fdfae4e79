"""The one search for the fewest items that suffice: settings, outputs, switches or changes.

A test answers True, False or None. None is unknown, as when memory runs out: it keeps an item, and
does not count as having shown that the item is needed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_TESTS = 64
# A chunk this small is split into single items at once.
_FEW = 4


@dataclass(frozen=True)
class Minimum(Generic[T]):
    items: list[T]
    is_proven: bool
    """Every item that could have gone was seen to be needed."""
    tests: int


def minimise(
    items: Sequence[T],
    suffices: Callable[[list[T]], bool | None],
    chunks: Iterable[list[T]] | None = None,
    *,
    may_be_empty: bool = False,
    most_tests: int = _MOST_TESTS,
    at_once: int = 1,
    each: Callable[..., Iterable[bool | None]] = map,
    on_smaller: Callable[[list[T]], object] = lambda kept: None,
) -> Minimum[T]:
    """Given that all the items suffice, leave out whole chunks of them, then ever smaller parts.

    Chunks are tried in their order, and an item in none stays. By default the last items go first.
    `each` makes up to `at_once` tests side by side.
    """
    kept, is_proven, tests = list(items), True, 0
    queue = deque(filter(None, [kept[::-1]] if chunks is None else chunks))

    def test(rest: list[T]) -> bool | None:
        return suffices(rest) if rest or may_be_empty else False

    while queue and tests < most_tests:
        batch = [queue.popleft() for _ in range(min(at_once, most_tests - tests, len(queue)))]
        tests += len(batch)
        rests = [[item for item in kept if item not in gone] for gone in map(set, batch)]
        answers = list(each(test, rests))
        needless = [chunk for chunk, answer in zip(batch, answers, strict=True) if answer]
        for chunk, answer in zip(batch, answers, strict=True):
            if not answer and len(chunk) > 1:
                size = 1 if len(chunk) <= _FEW else (len(chunk) + 1) // 2
                queue.extend(chunk[at : at + size] for at in range(0, len(chunk), size))
            elif answer is None:
                is_proven = False
        if needless:
            # Each of the others was needless only while the first was still there.
            if others := [item for chunk in needless[1:] for item in chunk]:
                queue.appendleft(others)
            on_smaller(kept := rests[answers.index(True)])
    return Minimum(kept, is_proven and not queue, tests)


def first_that_suffices(guesses: Iterable[T], suffices: Callable[[T], bool | None]) -> T | None:
    """A start for `minimise` among ever larger guesses, where all the items would cost too much."""
    return next((guess for guess in guesses if suffices(guess)), None)
