"""Which releases to try, and what their outcomes come to."""

from collections.abc import Callable, Sequence

from packaging.version import Version

from onnxreduce._core.results import Release, Releases

Fails = Callable[[Version], bool | None]
"""None for a release that says nothing either way."""
_MOST_STARTS = 3
_MOST_SKIPPED = 6


def explore(versions: Sequence[Version], recorded: Version, fails: Fails) -> None:
    """Find one that fails near the recorded one, and then the nearest on each side to pass."""
    place = sum(each.release < recorded.release for each in versions)
    nearest = sorted(range(len(versions)), key=lambda index: abs(index - place))[:_MOST_STARTS]
    start = next((index for index in nearest if fails(versions[index])), None)
    if start is not None:
        _bisect(versions[start + 1 :], fails, [])
        _bisect(versions[:start][::-1], fails, [])


def _bisect(outwards: Sequence[Version], fails: Fails, skipped: list[Version]) -> bool:
    """Whether one of them passes. Beyond many that are skipped, the rest would be too."""
    if not outwards:
        return False
    middle = len(outwards) // 2
    nearer, farther = outwards[:middle], outwards[middle + 1 :]
    outcome = fails(outwards[middle])
    if outcome:
        return _bisect(farther, fails, skipped)
    if outcome is None:
        skipped.append(outwards[middle])
    if _bisect(nearer, fails, skipped) or outcome is False:
        return True
    return len(skipped) < _MOST_SKIPPED and _bisect(farther, fails, skipped)


def concluded(runtime: str, recorded: Version, tried: Sequence[Release]) -> Releases:
    """About the run of failing releases in which the recorded one lies, or else the last run."""
    rows = sorted(tried, key=lambda each: Version(each.version or "0"))
    counted = [each for each in rows if each.fails is not None]
    failing = [index for index, each in enumerate(counted) if each.fails]
    if not failing:
        return Releases(runtime, tuple(rows))
    anchor = next((i for i in failing if Version(counted[i].version) >= recorded), failing[-1])
    good = max((index for index in range(anchor) if not counted[index].fails), default=-1)
    fixed = next((each.version for each in counted[anchor:] if not each.fails), None)
    last_good = counted[good].version if good >= 0 else None
    return Releases(runtime, tuple(rows), last_good, counted[good + 1].version, fixed)
