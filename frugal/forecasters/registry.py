"""The planners that `--planner` names. They differ only in how they forecast loss."""

from frugal.forecasters.knn import Knn
from frugal.forecasters.lookahead import Lookahead
from frugal.planner import Forecaster

FORECASTERS: dict[str, type[Forecaster]] = {kind.name: kind for kind in (Lookahead, Knn)}
DEFAULT_FORECASTER = Lookahead.name
