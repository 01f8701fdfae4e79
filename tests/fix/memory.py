"""What the loop of `fix` needs of a model, for one that is only a list of faults."""

from dataclasses import dataclass, field

from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import SetupError
from onnxreduce._core.failure import Failure
from onnxreduce._core.trial import Observation
from onnxreduce._fix.loop import FixLoop
from onnxreduce._fix.plan import Change
from onnxreduce._fix.remedies.remedy import Remedy
from onnxreduce._judge.verdict import Verdict
from onnxreduce._run.journal import Journal
from onnxreduce._run.scheduler import Scheduler


def change(text, **about):
    """From "remedy place"."""
    remedy, place = text.split()
    return Change(Remedy(remedy, "", None), place, **about)


def words(plan):
    return {f"{each.remedy.name} {each.place}" for each in plan}


@dataclass(frozen=True)
class Fault:
    name: str
    cured_by: str = ""
    proposals: tuple[tuple[str, ...], ...] = ()
    """What its repro suggests, right or wrong. Each is the changes of one plan."""
    sample: str = ""
    """The only one that shows it, if not all do."""
    made_by: str = ""
    """The change that brings it about, if the model itself is free of it."""


@dataclass
class MemoryRepairs:
    faults: list[Fault]
    needs: dict[str, str] = field(default_factory=dict)
    """By change, the one without which it does nothing."""
    is_unknown: object = lambda made: False
    breaks: frozenset[str] = frozenset()
    """The changes that alter the model's function."""
    blockers: dict[str, object] = field(default_factory=dict)
    scheduler: Scheduler = field(default_factory=lambda: Scheduler(Journal(), Budget()))
    converts = builds_are_slow = False

    def lacks_a_type_of_the_interface(self, verdict):
        return False

    def complete_the_table(self, plan, sample):
        return True

    def lowered(self, plan, verdict, withdrawn):
        return plan

    def ask(self, plan, samples):
        if self.is_unknown(words(plan)):
            return Verdict(samples[0], Observation(unresolved="memory: none is left"))
        for sample in samples:
            if left := self._left(plan, sample, ()):
                return _failing(left[0], sample)
        return Verdict(samples[-1], Observation(), has_margin=True)

    def require_verdict(self, verdict):
        if verdict.answer is None:
            raise SetupError(verdict.why)

    def applicable(self, plan):
        made = words(plan)
        return tuple(e for e in plan if self.needs.get(*words([e])) in (None, *made))

    def next_fault(self, plan, sample):
        return next(iter(self._left(plan, sample, self.blockers)), None)

    def beside_blockers(self, plan, sample):
        return (fault := self.next_fault(plan, sample)) and _failing(fault, sample)

    def cures(self, fault, plan):
        yield [(*plan, *map(change, each)) for each in fault.proposals]

    def block(self, fault):
        self.blockers[fault.name] = fault
        return True

    def to_blame(self, fault, plan):
        return [each for each in plan if words([each]) == {fault.made_by}]

    def spoiling(self, plan, sample):
        return []

    def give_up(self, verdict):
        self.blockers[""] = verdict

    def keeps_the_function(self, plan, sample):
        return self.breaks.isdisjoint(words(plan))

    def fastest(self, plans):
        return plans[0]

    def with_precautions(self, plan, samples):
        return plan

    def report_progress(self, phase):
        pass

    def _left(self, plan, sample, cut_out):
        made = words(self.applicable(plan))
        shown = (each for each in self.faults if each.sample in ("", sample))
        shown = (each for each in shown if each.made_by in ("", *made))
        return [each for each in shown if each.cured_by not in made and each.name not in cut_out]


def _failing(fault, sample):
    return Verdict(sample, Observation((Failure("error", fault.name, fault.name, "build"),)))


def fixed(repairs, plan=(), samples=("one",), held_back=(), further=()):
    loop = FixLoop(repairs, plan, samples, held_back)
    loop.run(repairs.ask((), loop.samples), further)
    return loop
