"""The order of the passes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from onnxreduce._core.results import Status
from onnxreduce._core.trial import Sought
from onnxreduce._search.data_guard import KeepsTheError, shrink_data
from onnxreduce._search.passes import delete, layers, probe
from onnxreduce._search.passes.rewrite import rewrite
from onnxreduce._search.passes.slice import (
    drop_outputs,
    drop_outputs_with_their_nodes,
    slice_to_failure,
)
from onnxreduce._search.search import Search

_Passes = list[tuple[str, Callable[[Search], None]]]

# Cheap passes that remove much at once. They run first, and again after inlining.
_COARSE: _Passes = [
    ("known faults", probe.probe_patterns),
    ("suspects", probe.probe_suspects),
    ("tiles", probe.probe_tiles),
    ("slice", slice_to_failure),
    ("outputs", drop_outputs_with_their_nodes),
    # When many small chunks all have to stay, a path is needed, and bypassing shortens it faster.
    ("chunks", partial(delete.delete_chunks, order=delete.main_nodes, most_chunks=12)),
    ("constants", delete.fold_support),
]
_BETWEEN_LAYERS: _Passes = [*_COARSE[:-1], ("layers", layers.delete_layers)]
# Thorough passes, which run until none helps. Each label is a phase that reports show.
_DELETIONS: _Passes = [
    ("chunks", partial(delete.delete_chunks, order=delete.all_nodes)),
    ("single nodes", delete.delete_singles),
    ("pairs", delete.delete_pairs),
]
_FINE: _Passes = [*_DELETIONS, ("outputs", drop_outputs)]
_LONG_PATH = 16
_MOST_ROLLBACKS = 8


def shrink(search: Search, *, keep_values: bool = False) -> Status:
    """The whole search. It is "partial" if checks were too erratic to finish."""
    if search.failure.rounding and not _find_culprit_despite_rounding(search):
        return "no-local-culprit"
    return "reduced" if reach_fixed_point(search, keep_values) else "partial"


def reach_fixed_point(search: Search, keep_values: bool) -> bool:
    """Run all passes until none helps. False if checks were too erratic to be sure of that."""
    search.stop_builds_early()
    if search.fused:
        with search.guarded(layers.WholeLayers()):
            _run(search, _BETWEEN_LAYERS)
    for _ in range(_MOST_ROLLBACKS):
        _shrink_nodes(search)
        # A fluke is better found out before shapes and values are spent on it.
        if not search.confirm(fully=False):
            continue
        while not keep_values and _shrink_data(search) and _shrink_nodes(search, fine_only=True):
            pass
        # Any deletion that passed may have missed the failure by chance.
        with search.patiently():
            _until_stuck(search, [("single nodes", delete.delete_singles)])
            if search.flaky:
                _shrink_nodes(search)
            if search.confirm(fully=True):
                return True
    return False


def make_values_synthetic(search: Search) -> None:
    shrink_data(
        search, partial(_run, passes=_rewrites("synthetic")), partial(_run, passes=_DELETIONS)
    )
    search.confirm(fully=True)


def _find_culprit_despite_rounding(search: Search) -> bool:
    """Rounding could explain the whole model's error. See whether a part has one that it cannot."""
    sought = replace(search.sought, failure=replace(search.failure, rounding=False))
    search.enter("tiles")
    with search.guarded(layers.WholeLayers()):
        if has_a_culprit := _adopt_tile_beyond_rounding(search, sought):
            probe.probe_tiles(search)
    return has_a_culprit


def _adopt_tile_beyond_rounding(search: Search, sought: Sought) -> bool:
    """A tile may hold a fault beside the tie that excuses it, so its own tiles are tried too."""
    with search.fork(sought) as fork:
        if probe.adopt_tile(fork):
            search.take_over(fork)
            return True
    with search.fork() as fork:
        if probe.adopt_tile(fork) and _adopt_tile_beyond_rounding(fork, sought):
            search.take_over(fork)
            return True
    return False


def _shrink_nodes(search: Search, *, fine_only: bool = False) -> bool:
    """Delete, inline and bypass nodes until nothing helps, and return whether fewer are left."""
    start = search.steps[-1].nodes
    while True:
        if not fine_only:
            _run(search, _COARSE)
        if len(search.best.nodes) > _LONG_PATH:
            _run(search, _rewrites("bypass"))
        _until_stuck(search, _FINE)
        kinds = ["inline", *([] if search.failure.output else ["inline untaken"])]
        if _run(search, _rewrites(*kinds)):
            fine_only = False
        elif _freeze(search) or _run(search, _rewrites("bypass", "bodies")):
            fine_only = True
        else:
            return search.steps[-1].nodes < start


def _freeze(search: Search) -> bool:
    return shrink_data(search, partial(_run, passes=_rewrites("freeze")), _deletes_a_main_node)


def _deletes_a_main_node(search: Search) -> bool:
    """Try deletions. Support nodes do not count, as they are meant to go once shapes are fixed."""
    before = len(delete.main_nodes(search.best))
    _run(search, _DELETIONS)
    return len(delete.main_nodes(search.best)) < before


def _shrink_data(search: Search) -> bool:
    return shrink_data(search, _edit_data, partial(_run, passes=_DELETIONS))


def _edit_data(search: Search) -> bool:
    with search.guarded(KeepsTheError(search)):
        changed = _until_stuck(search, _rewrites("shapes"))
        return _run(search, _rewrites("values")) or changed


def _rewrites(*kinds: str) -> _Passes:
    return [(kind, partial(rewrite, kind=kind)) for kind in kinds]


def _until_stuck(search: Search, passes: _Passes) -> bool:
    changed = False
    while True:
        search.rebase()
        if not _run(search, passes):
            return changed
        changed = True


def _run(search: Search, passes: _Passes) -> bool:
    before = len(search.steps)
    for phase, apply in passes:
        search.enter(phase)
        apply(search)
    return len(search.steps) > before
