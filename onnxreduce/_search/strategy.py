"""The order of the passes."""

from collections.abc import Callable, Hashable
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
_WINDOWS: _Passes = [
    ("known faults", probe.probe_patterns),
    ("suspects", probe.probe_suspects),
    ("tiles", probe.probe_tiles),
    ("slice", slice_to_failure),
    ("outputs", drop_outputs_with_their_nodes),
]
_ENDS: _Passes = [("chunks", delete.trim_ends)]
# When many small chunks all have to stay, a path is needed, and bypassing shortens it faster.
_LARGE_CHUNKS: _Passes = [
    ("chunks", partial(delete.delete_chunks, order=delete.main_nodes, most_chunks=12))
]
_BETWEEN_LAYERS: _Passes = [*_WINDOWS, *_LARGE_CHUNKS, ("layers", layers.delete_layers)]
# Thorough passes, which run until none helps. Each label is a phase that reports show.
_SINGLES: _Passes = [("single nodes", delete.delete_singles)]
_PAIRS: _Passes = [("pairs", delete.delete_pairs)]
_DELETIONS: _Passes = [
    ("chunks", partial(delete.delete_chunks, order=delete.all_nodes)),
    *_SINGLES,
    *_PAIRS,
]
_FINE: _Passes = [*_DELETIONS, ("outputs", drop_outputs)]
_FEW_NODES = 16
# If no tile has taken it down to this, the fault needs distant nodes, and the ends are no better
# to cut than the middle.
_ONE_PLACE = 64
# With this many values to a node, it is they that a check spends its time on.
_HEAVY_VALUES = 1 << 21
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
        _shrink_nodes(search, may_shrink_shapes=not keep_values)
        # A fluke is better found out before shapes and values are spent on it.
        if not search.confirm(fully=False):
            continue
        search.on_milestone(search, "nodes")
        has_new_data = False
        while not keep_values and _shrink_data(search):
            if not _shrink_nodes_on_new_data(search):
                has_new_data = True
                break
        search.on_milestone(search, "repro")
        if _confirm_as_minimal(search, had_two_looks=has_new_data):
            return True
    return False


def _confirm_as_minimal(search: Search, *, had_two_looks: bool) -> bool:
    """Any deletion that passed may have missed the failure by chance, so each has a second look.

    One that was tried on the model's own data and on the simpler data has had that.
    """
    with search.patiently():
        if had_two_looks and not (search.flaky or search.stop_after):
            if not search.confirm(fully=True):
                return False
            if not search.flaky:
                return True
        _until_stuck(search, _SINGLES)
        if search.flaky:
            _shrink_nodes(search)
        return search.confirm(fully=True)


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


def _shrink_nodes(
    search: Search, *, is_coarse: bool = True, may_shrink_shapes: bool = False
) -> None:
    """Delete, inline and bypass nodes until nothing helps."""
    while True:
        if is_coarse:
            _delete_coarsely(search, may_shrink_shapes)
        if is_coarse or len(search.best.nodes) > _FEW_NODES:
            # Before the thorough passes, which would have to be made again after each bypass.
            _run(search, _rewrites("bypass"))
        if is_coarse and len(search.best.nodes) <= _FEW_NODES:
            search.on_milestone(search, "likely nodes")
        _until_stuck(search, _FINE)
        kinds = ["inline", *([] if search.failure.output else ["inline untaken"])]
        is_coarse = _run(search, _rewrites(*kinds))
        if not (is_coarse or _freeze(search) or _run(search, _rewrites("bypass", "bodies"))):
            return


def _delete_coarsely(search: Search, may_shrink_shapes: bool) -> None:
    _run(search, _WINDOWS)
    size = search.steps[-1].trial.size
    if may_shrink_shapes and size.nodes <= _FEW_NODES and size.values >= size.nodes * _HEAVY_VALUES:
        shrink_data(search, _edit_shapes, partial(_run, passes=_DELETIONS))
    if len(delete.main_nodes(search.best)) <= _ONE_PLACE:
        _run(search, _ENDS)
    if len(delete.main_nodes(search.best)) > _FEW_NODES:
        _run(search, _LARGE_CHUNKS)
    _run(search, [("constants", delete.fold_support)])


def _shrink_nodes_on_new_data(search: Search) -> bool:
    """Returns whether fewer are left. All passes run again for an error, or if one node goes."""
    start = search.steps[-1].nodes
    bypass_again: _Passes = [("bypass", partial(rewrite, kind="bypass", likely_first=False))]
    if search.failure.kind == "error" or _deletes_a_node(search) or _run(search, bypass_again):
        _shrink_nodes(search, is_coarse=False)
    return search.steps[-1].nodes < start


def _deletes_a_node(search: Search) -> bool:
    """If some nodes can go together, then one of them can alone, but for a Q with its DQ."""
    best = search.best
    has_support = len(delete.main_nodes(best)) < len(best.nodes)
    return _run(search, _SINGLES + _PAIRS * has_support)


def _freeze(search: Search) -> bool:
    return shrink_data(search, partial(_run, passes=_rewrites("freeze")), _deletes_a_main_node)


def _deletes_a_main_node(search: Search) -> bool:
    """Try deletions. Support nodes do not count, as they are meant to go once shapes are fixed."""
    before = len(delete.main_nodes(search.best))
    _run(search, _DELETIONS)
    return len(delete.main_nodes(search.best)) < before


def _shrink_data(search: Search) -> bool:
    return shrink_data(search, _edit_data, _deletes_all_it_can)


def _deletes_all_it_can(search: Search) -> bool:
    if has_deleted := _deletes_a_node(search):
        _run(search, _DELETIONS)
    return has_deleted


def _edit_data(search: Search) -> bool:
    with search.guarded(KeepsTheError(search)):
        return _crop(search) | _run(search, _rewrites("values"))


def _edit_shapes(search: Search) -> bool:
    with search.guarded(KeepsTheError(search)):
        return _crop(search)


def _crop(search: Search) -> bool:
    """The crops that leave least come first, as their checks cost least."""
    before, ruled_out = len(search.steps), set[Hashable]()
    while True:
        _until_stuck(search, [("shapes", partial(rewrite, kind="shapes", ruled_out=ruled_out))])
        # These seldom work, so they run side by side, unless each is slow to prepare.
        is_heavy = search.steps[-1].trial.size.values >= _HEAVY_VALUES
        if _run(search, [("shapes", partial(rewrite, kind="ends", likely_first=is_heavy))]):
            ruled_out.clear()  # The axes start at other values now.
        elif not _run(search, [("shapes", partial(rewrite, kind="fractions"))]):
            return len(search.steps) > before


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
