"""Keep only what a failing output depends on."""

from dataclasses import replace

from onnxreduce._search.search import Search


def slice_to_failure(search: Search) -> None:
    best = search.best
    sliced = best.sliced_to(search.failure.output)
    if sliced != best:
        search.adopt_first([sliced])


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
