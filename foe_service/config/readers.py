"""The order that `reads` puts experts in."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from experts.specs.base import Spec
from foe_service.config.yaml_reader import Place
from foe_service.core.errors import InputError, suggestion

if TYPE_CHECKING:
    import networkx as nx

MAX_DRAFTS = 7  # behind one reader, since the planner searches every subset of them


def _graph_of(experts: Mapping[str, Spec]) -> "nx.DiGraph":
    """Return the graph with an edge from each draft to its reader."""
    import networkx as nx

    return nx.DiGraph({name: spec.reads for name, spec in experts.items()}).reverse()


def stages_of(experts: Mapping[str, Spec]) -> list[list[str]]:
    if not any(spec.reads for spec in experts.values()):
        return [list(experts)]
    import networkx as nx

    stages = nx.topological_generations(_graph_of(experts))
    return [[name for name in experts if name in stage] for stage in stages]


def check_reads(
    experts: Mapping[str, Spec], reference: str | None, error: Callable[[Place, str], InputError]
) -> None:
    readers = {name: spec.reads for name, spec in experts.items() if spec.reads}
    if not readers:
        return
    import networkx as nx

    graph = _graph_of(experts)
    for name, drafts in readers.items():
        place = "experts", name, "reads"
        for draft in drafts:
            if draft not in experts:
                raise error(
                    place, f"`reads`: no expert is called {draft!r}{suggestion(draft, experts)}"
                )
            if drafts.count(draft) > 1:
                raise error(place, f"`reads` lists {draft!r} twice")
        if not nx.is_directed_acyclic_graph(
            graph.subgraph(before := {name, *nx.ancestors(graph, name)})
        ):
            circle = [reader for _, reader in nx.find_cycle(graph.subgraph(before))][::-1]
            raise error(place, f"`reads` goes in a circle: {' reads '.join([*circle, circle[0]])}")
        if len(before) - 1 > MAX_DRAFTS:
            raise error(
                place,
                f"{name} needs {len(before) - 1} experts before it, and {MAX_DRAFTS} is the most",
            )
        if name == reference:
            raise error(
                place, f"the reference {name} must be able to answer alone, with no `reads`"
            )
