"""What PyTorch's exporters leave on a node about its place in the user's code."""

import functools
import re
from collections import Counter

from onnx import ModelProto, NodeProto

from onnxreduce._graph import protos

# With dynamo, the metadata hold Python's own traceback. Without, and with verbose=True, the doc
# string holds one frame a line, the innermost first.
_TRACEBACK_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in .*(?:\n {4}(.+))?')
_TORCHSCRIPT_FRAME = re.compile(r"^(.+\.py)\((\d+)\): ", re.M)
_INSIDE_TORCH = re.compile(r"(?:site|dist)-packages[/\\]torch[/\\]|^<")


def places_in_source(model: ModelProto) -> dict[str, str]:
    """By node, as in `blocks.0.fc, net.py:6: return self.fc(x)`."""
    nodes = list(protos.all_nodes(model))
    # Two bodies may use one name, and a wrong line is worse than none.
    uses = Counter(node.name for node in nodes)
    return {node.name: place for node in nodes if uses[node.name] == 1 and (place := _place(node))}


def _place(node: NodeProto) -> str:
    if not (node.metadata_props or node.doc_string):
        return ""
    notes = {each.key: str(each.value) for each in node.metadata_props}
    # From the whole model down to the operator, as in ['', 'blocks.0', 'blocks.0.fc', 'linear'].
    module = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))[-2:-1]
    line = _innermost_line(notes.get("pkg.torch.onnx.stack_trace", ""), str(node.doc_string))
    return ", ".join(filter(None, [*module, line]))


@functools.lru_cache(1024)
def _innermost_line(traceback: str, doc_string: str) -> str:
    frames = _TRACEBACK_FRAME.findall(traceback)[::-1]
    frames += [(*each, "") for each in _TORCHSCRIPT_FRAME.findall(doc_string)]
    for file, number, code in frames:
        if not _INSIDE_TORCH.search(file):
            return f"{file}:{number}: {code.strip()}" if code else f"{file}:{number}"
    return ""
