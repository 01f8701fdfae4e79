"""How far a check can be trusted, given that two builds of one model may differ."""

import math

from onnxreduce._core.failure import Failure
from onnxreduce._core.thresholds import (
    ACCEPT_ODDS,
    ASSUMED_RATE,
    CONFIRM_ODDS,
    RAREST_RATE,
    SPURIOUS_RATE,
)
from onnxreduce._core.trial import Sought, Trial
from onnxreduce._run.cursor import JournalCursor


class Flakiness:
    """Decides whether a trial fails: by one run at first, and by many once two have disagreed.

    A `patient` question also runs a passing trial again, in case it passed by chance.
    """

    def __init__(self, cursor: JournalCursor, repeats: int) -> None:
        """`repeats` scales the effort, and 1 trusts every check."""
        self.repeats = repeats
        self.detected = False
        self._cursor = cursor
        self._rate = ASSUMED_RATE

    def tally(self, trial: Trial, sought: Sought) -> tuple[int, int]:
        """How many of the trial's runs so far showed the failure, and how many there were."""
        history = self._cursor.history(trial)
        return sum(sought.find(each) is not None for each in history), len(history)

    def expect_failure(self, trial: Trial, sought: Sought) -> None:
        """Take any run of the trial that did not show the failure as a sign of flakiness."""
        failed, total = self.tally(trial, sought)
        self.detected |= failed < total

    def failure_in(self, trial: Trial, sought: Sought, *, patient: bool) -> Failure | None:
        """The latest such failure of a trial that has run at least once, unless it is a fluke."""

        def latest() -> Failure | None:
            return next(filter(None, map(sought.find, reversed(self._cursor.history(trial)))), None)

        tries = 2 if patient and self.repeats > 1 else 1
        if tries > 1 and self.detected:
            # With the default effort, enough tries that a failure is missed 1 time in 400.
            tries = math.ceil(-1.5 * self.repeats / math.log(1 - self._rate))
        while not latest() and len(self._cursor.history(trial)) < tries:
            self.detected |= sought.find(self._cursor.observe_again(trial)) is not None
        is_real = latest() and (not self.detected or self.is_real(trial, sought, patient=patient))
        return latest() if is_real else None

    def holds_up(self, trial: Trial, sought: Sought, again: int, *, patient: bool) -> bool:
        """Whether a trial that has failed still counts as failing after `again` more runs."""
        if self.repeats == 1:
            return True
        while (missing := again + 1 - len(self._cursor.history(trial))) > 0:
            self._cursor.observe_again(trial, ahead=missing)
        self.expect_failure(trial, sought)
        return not self.detected or self.is_real(trial, sought, CONFIRM_ODDS, patient=patient)

    def is_real(
        self, trial: Trial, sought: Sought, accept_odds: float = ACCEPT_ODDS, *, patient: bool
    ) -> bool:
        """Run the trial until its failures are clearly too many, or too few, for chance."""
        rate, spurious = self._rate, min(SPURIOUS_RATE, self._rate / 6)
        reject_odds = 1 / (ACCEPT_ODDS if patient else 10)
        while True:
            failed, total = self.tally(trial, sought)
            odds = (rate / spurious) ** failed * ((1 - rate) / (1 - spurious)) ** (total - failed)
            if odds >= accept_odds or odds <= reject_odds or total >= 25 * self.repeats:
                return bool(odds >= accept_odds)
            self._cursor.observe_again(trial)

    def take_rate_from(self, trial: Trial, sought: Sought) -> None:
        """From now on, expect a real failure no more often than this trial shows it."""
        while len(self._cursor.history(trial)) < 5 * self.repeats:
            self._cursor.observe_again(trial)
        failed, total = self.tally(trial, sought)
        self._rate = max(RAREST_RATE, min(self._rate, failed / total))
