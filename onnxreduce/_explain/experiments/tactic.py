"""Which tactic is wrong: put others in an editable timing cache until the failure is gone."""

from functools import partial
from typing import Any

from onnxreduce._core.minimise import minimise
from onnxreduce._core.words import listed
from onnxreduce._explain.experiments import rebuilds
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import protos

QUESTION = Question("tactic", "Is one tactic wrong?")
_MOST_ALTERNATIVES = 3


def run(lab: Lab) -> Answer | None:
    if not (lab.sides.edits_timings and rebuilds.applies(lab)):
        return None
    failing = next((each.seen.reading for each in rebuilds.builds(lab) if each.fails), None)
    choices = [each for each in failing["choices"] if each["others"]] if failing else []
    if not (failing and choices):
        return QUESTION.answer("untested", "No failing build logged a choice between tactics.")
    cache = rebuilds.cache_file(lab, failing)

    def cures(rank: int, swapped: list[int]) -> bool | None:
        entries = ((choices[n]["key"], _other(choices[n], rank)[1]) for n in swapped)
        tactics = tuple((key, int(number, 16)) for key, number in entries)
        return lab.ask(timing_cache=cache, retime=True, tactics=tactics).answer

    if cures(0, []) is not False:
        return QUESTION.answer("untested", "A failing build's cache does not pin the failure.")
    every, answers = list(range(len(choices))), []
    for rank in range(min(_MOST_ALTERNATIVES, max(len(each["others"]) for each in choices))):
        answers.append(cures(rank, every))
        if answers[-1]:
            guilty = minimise(every, partial(cures, rank)).items
            return _named(lab, [choices[number] for number in guilty], rank)
    if None in answers:
        return QUESTION.answer("untested", "With other tactics it fails in another way.")
    return QUESTION.answer("ruled-out", "It fails too with the next fastest tactics throughout.")


def _other(choice: dict[str, Any], rank: int) -> list[str]:
    """The kernel and the hash of a slower tactic."""
    return list(choice["others"][min(rank, len(choice["others"]) - 1)])


def _named(lab: Lab, guilty: list[dict[str, Any]], rank: int) -> Answer:
    nodes = [node.name for node in protos.all_nodes(lab.case.model)]
    clauses, data = [], []
    for choice in guilty:
        (kernel, bad), (_, good) = choice["selected"], _other(choice, rank)
        # TensorRT adds to a node's name, and only a whole name can be hidden by --anonymize.
        node = max((name for name in nodes if name in choice["op"]), key=len, default="")
        where = f" at {node!r}" if node else ""
        clauses.append(f"{good} in place of {bad} ({kernel}){where}")
        data.append(
            {"key": choice["key"], "node": node, "kernel": kernel, "bad": bad, "good": good}
        )
    evidence = f"A tactic is at fault: the failure is gone with {listed(clauses)}."
    return QUESTION.answer("confirmed", evidence, "runtime-bug", tactics=data)
