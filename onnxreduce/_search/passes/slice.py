"""Keep only what a failing output depends on."""

from dataclasses import replace

from onnxreduce._search.search import Search


def slice_to_failure(search: Search) -> None:
    best = search.best
    sliced = best.sliced_to(search.failure.output)
    if sliced != best:
        search.adopt_first([sliced])


def drop_outputs_with_their_nodes(search: Search) -> None:
    """For a failure that needs a second output: drop the others, in halving chunks."""
    if not search.failure.output:
        return
    size = len(search.best.outputs)
    while size > 1:
        size, start = (size + 1) // 2, 0
        while True:
            best = search.best
            others = [name for name in best.outputs if name != search.failure.output]
            starts = range(start, len(others), size)
            chunks = (others[each : each + size] for each in starts)
            fewer = (best.with_outputs(n for n in best.outputs if n not in e) for e in chunks)
            if (adopted := search.adopt_first(fewer)) is None:
                break
            start = starts[adopted]


def drop_outputs(search: Search) -> None:
    position = 0
    while len(search.best.outputs) > 1:
        best = search.best
        read = {name for index in best.nodes for name in best.topology.nodes[index].inputs}
        fewer = (
            replace(best, outputs=tuple(each for each in best.outputs if each != name))
            if name in read or _has_sibling(search, name)
            else None
            for name in best.outputs[position:]
        )
        adopted = search.adopt_first(fewer)
        if adopted is None:
            return
        position += adopted


def _has_sibling(search: Search, name: str) -> bool:
    """Whether the output's producer, if it has one, would still serve another output."""
    producer = search.best.topology.producer
    others = (each for each in search.best.outputs if each != name)
    return name not in producer or any(producer.get(each) == producer[name] for each in others)
