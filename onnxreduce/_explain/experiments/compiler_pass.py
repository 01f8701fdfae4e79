"""Which pass of TensorRT's compiler does it: the fewest switches with which the failure is gone."""

from collections import deque
from collections.abc import Sequence

from onnxreduce._core import routes
from onnxreduce._core.minimise import minimise
from onnxreduce._core.results import Outcome
from onnxreduce._core.settings import TRT
from onnxreduce._core.words import quoted
from onnxreduce._explain.lab import Answer, Lab, Question, Setting
from onnxreduce._judge.verdict import Evidence, Job, Verdict

QUESTION = Question(routes.EXPERIMENT, "Does a TensorRT compiler switch make the failure go away?")
_MOST_GROUPS = 24
# Only a compiler that reads the variable objects to this value.
_PROBE = "-reshape_ppg=probe"


def run(lab: Lab) -> Answer | None:
    if lab.sides.target.runtime != TRT or lab.failure.rounding or lab.failure.stage == "parse":
        return None
    listed = lab.sides.traits.get("switches", {})
    if not (listed or _reads_the_variable(lab)):
        reason = f"{lab.target_name} lists no switches, and reads none from {routes.VARIABLE} here."
        return QUESTION.answer("untested", reason)
    trials = _Trials(lab)
    if (group := trials.first_cure(_groups(lab, listed))) is None:
        return _no_cure(trials)
    # With tactics timed anew, it may pass with no switch at all.
    may_vary = lab.sides.times_tactics or lab.is_flaky
    if not (switches := minimise(group, trials.cures, may_be_empty=may_vary).items):
        return QUESTION.answer("untested", "A new build passes even without a switch.")
    route = " ".join(switches)
    verb = "are" if switches[1:] else "is"
    evidence = (
        f"The {routes.passes_of(switches)} {verb} involved: the failure is gone with {route}."
    )
    whole = trials.route(switches)
    remedy = Setting(routes.how_to_take(whole, bool(listed)), {"build_route": whole})
    return QUESTION.answer("confirmed", evidence, "runtime-bug", [remedy], switches=switches)


class _Trials:
    """Builds with more switches than the user's, and what came of those that cured nothing."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self.useless: list[str] = []
        self.ignored: list[str] = []
        self.unknown: list[str] = []
        """Those that could not be checked."""

    def route(self, switches: Sequence[str]) -> str:
        return routes.extended(self._lab.sides.target.settings.build_route, switches)

    def cures(self, switches: Sequence[str]) -> bool | None:
        return self._ask(switches).answer

    def first_cure(self, groups: Sequence[list[str]]) -> list[str] | None:
        """One switch may break the build that another cures, so a group that does is halved."""
        queue = deque(filter(None, groups))
        for _ in range(_MOST_GROUPS):
            if not queue:
                break
            group = queue.popleft()
            if (verdict := self._ask(group)).passes:
                return group
            if verdict.fails or (verdict.seen.failures and len(group) == 1):
                self.useless += group
            elif ignored := [each for each in verdict.seen.reading if each in group]:
                self.ignored += ignored
                queue.extendleft(filter(None, [[each for each in group if each not in ignored]]))
            elif half := len(group) // 2:
                queue += [group[:half], group[half:]]
            else:
                self.unknown += group
        self.unknown += [switch for group in queue for switch in group]
        return None

    def _ask(self, switches: Sequence[str]) -> Verdict:
        lab = self._lab
        # A timing cache holds compiled kernels too, which were made without the switches.
        job = lab.job(None, _ignored, build_route=self.route(switches), retime=True)
        return lab.session.judge.ask([job], lab.tries, lab.sought)


def _groups(lab: Lab, listed: dict[str, str]) -> list[list[str]]:
    """The published switches, then the others that are on by default. The user's stay as given."""
    own = f"{lab.sides.target.settings.build_route} {lab.sides.target_details.get('switches', '')}"
    taken = {*map(routes.name_of, own.split())}
    published = [e for e in routes.PUBLISHED if not listed or e.partition("=")[0] in listed]
    others = [f"{name}=off" for name, default in listed.items() if default == "on"]
    others = [each for each in others if each not in published and routes.is_route(each)]
    return [[e for e in group if routes.name_of(e) not in taken] for group in (published, others)]


def _reads_the_variable(lab: Lab) -> bool:
    if not lab.sides.traits["has_strong_typing"]:  # It is not known to work before TensorRT 10.
        return False
    settings = {"build_route": _PROBE, "build_only": True, "retime": True}
    job = Job(lab.case, settings, is_experiment=True, read=_ignored)
    return _PROBE in lab.session.judge.ask([job]).seen.reading


def _ignored(evidence: Evidence) -> list[str]:
    return routes.ignored_in(evidence.log)


def _no_cure(trials: _Trials) -> Answer:
    useless, ignored, unknown = trials.useless, trials.ignored, trials.unknown
    is_ruled_out = bool(useless) and not unknown
    sentences = {
        "No compiler switch makes the failure go away.": is_ruled_out,
        f"The model still fails with the switches that were tried ({len(useless)}).": useless,
        f"The compiler ignored {len(ignored)} of the switches.": ignored,
        f"The model could not be checked with {quoted(unknown)}.": unknown,
    }
    evidence = " ".join(text for text, holds in sentences.items() if holds)
    evidence = evidence or "Your build route already sets every switch."
    outcome: Outcome = "ruled-out" if is_ruled_out else "untested"
    return QUESTION.answer(outcome, evidence, tried=useless, ignored=ignored)
