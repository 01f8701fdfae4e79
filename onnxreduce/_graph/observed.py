"""What runs of a model show of its tensors, where shape inference cannot tell."""

from functools import lru_cache

import numpy as np

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source


class Observed:
    """Serves every rewrite of the model too, as tensors keep their names. It runs when asked."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.typed = lru_cache(2)(self._typed)

    def values(self, name: str) -> list[np.ndarray]:
        """On the sample, and then at the corners of any profile. Empty if one is unknown."""
        recordings = [self._source.recording, *self._source.corners]
        values = [each.value(name) for each in recordings]
        is_sound = not any(each.has_stand_ins for each in recordings)
        known = [each for each in values if each is not None]
        return known if is_sound and len(known) == len(values) else []

    def _typed(self, case: Case) -> Case:
        """A case from which every type and rank is inferred, past ONNX Runtime's operators too."""
        proven, recorded = case.without_assumed_sizes(), self._source.topology.producer
        made = (name for node in case.model.graph.node for name in node.output if name in recorded)
        unknown = [name for name in made if proven.dims(name) is None]
        values = {name: self._source.recording.value(name) for name in unknown}
        model = protos.copy(proven.model)
        declared = {each.name: each for each in (*model.graph.value_info, *model.graph.output)}
        for name, value in values.items():
            if value is not None:
                own = declared.get(name) or model.graph.value_info.add()
                own.CopyFrom(protos.declare(name, value, [None] * value.ndim))
        return Case(model, case.feeds)
