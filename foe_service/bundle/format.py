"""The bundle format: the name under which each class and field is stored, and its versions.

Fitted dataclasses are stored as a JSON tree with named arrays. No code is ever loaded.

Stored names never change, whatever the code calls things. To rename a field in the code, add
`stored_name="new_name"` to its line here. To change what is stored, or what it means, raise
VERSION, add a migration (migrations.py), and add fixtures (tests/support/bundle_fixtures.py).
"""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np

from experts.core.meter import Meter
from experts.core.price import Price
from foe_service.bundle.bundle import Bundle, Profile
from foe_service.bundle.dataset import Dataset
from foe_service.bundle.reply_form import ReplyForm
from frugal.calibration import Folds, OperatingPoints
from frugal.conversations import Turns
from frugal.curve import Curve, Point
from frugal.forecasters.knn import Knn
from frugal.forecasters.lookahead import Lookahead
from frugal.planner import Planner
from fuser.arrays import Array
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser
from fuser.input_encoder import InputEncoder
from fuser.input_measures import ChatVocabulary
from fuser.network import Network
from fuser.roster import Roster
from fuser.scorers.confusion import Confusion
from fuser.scorers.neighbours import Index, Neighbours
from fuser.scorers.neural import Agreement, ByPart, Gate, Mlp
from fuser.scorers.simple import Linear, Single, Vote
from fuser.student import NumberScale, Student
from fuser.tasks.base import Examples
from fuser.tasks.class_weights import ClassWeights
from fuser.tasks.classification import ClassificationTask, MultipleChoiceTask
from fuser.tasks.extraction import ExtractionTask, FieldEvidence
from fuser.tasks.generation import GenerationTask
from fuser.tasks.multilabel import MultilabelTask
from fuser.tasks.regression import RegressionTask
from fuser.tasks.replies import ReplyReader
from fuser.tasks.signals import Cues, Phrases, Projection, Scales
from fuser.tasks.similarity import KeyTerms
from fuser.vocabulary import Vocabulary

Arrays = dict[str, Array]


class Stored(NamedTuple):
    """A dataclass, and the attribute that each of its stored fields fills."""

    kind: type
    attributes: dict[str, str]


class UnknownNameError(Exception):
    """The tree names a class or a field that the table lacks."""


def stored(kind: type, fields: str, /, **renamed: str) -> Stored:
    return Stored(kind, {name: renamed.get(name, name) for name in fields.split()})


def pack(root: Any, table: Mapping[str, Stored]) -> tuple[Any, Arrays]:
    names = {entry.kind: name for name, entry in table.items()}
    arrays: Arrays = {}
    places: dict[int, str] = {}  # an object that is shared is stored once

    def walk(value: Any, place: str) -> Any:
        if isinstance(value, tuple):
            return [walk(item, f"{place}.{i}") for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {"plain": value}
        if not is_dataclass(value) and not isinstance(value, np.ndarray):
            return value
        if places.setdefault(id(value), place) != place:
            return {"same as": places[id(value)]}
        if isinstance(value, np.ndarray):
            arrays[place] = value
            return {"array": place}
        fields = table[name := names[type(value)]].attributes.items()
        return {"type": name} | {
            key: walk(getattr(value, a), f"{place}.{key}") for key, a in fields
        }

    return walk(root, "bundle"), arrays


def unpack(tree: Any, arrays: Arrays, table: Mapping[str, Stored]) -> Any:
    built: dict[str, Any] = dict(arrays)

    def walk(node: Any, place: str) -> Any:
        if isinstance(node, list):
            return tuple(walk(item, f"{place}.{i}") for i, item in enumerate(node))
        if not isinstance(node, dict):
            return node
        if "plain" in node:
            return node["plain"]
        if "type" not in node:
            return built[node.get("array") or node["same as"]]
        if node["type"] not in table:
            raise UnknownNameError(node["type"])
        kind, attributes = table[node["type"]]
        for key in node.keys() - attributes.keys() - {"type"}:
            raise UnknownNameError(f"{node['type']}.{key}")
        built[place] = kind(**{a: walk(node[k], f"{place}.{k}") for k, a in attributes.items()})
        return built[place]

    return walk(tree, "bundle")


VERSION = 3

STORED = {
    "Bundle": stored(
        Bundle,
        "settings experts training sketch folds trained held_out dearest calibration "
        "reply_form student",
        sketch="input_encoder",
        dearest="costliest",
        calibration="operating_points",
    ),
    "Profile": stored(
        Profile,
        "name meter label_map domain fingerprint latency_ms merit samples token_caps reads",
        merit="solo_quality",
    ),
    "Meter": stored(
        Meter,
        "price max_output_tokens prompt_bytes copies heeds_options ceiling",
        heeds_options="takes_options",
    ),
    "Price": stored(
        Price,
        "per_call per_million_input_tokens per_million_output_tokens "
        "per_million_cached_input_tokens per_million_cache_write_tokens "
        "per_million_hour_cache_write_tokens cache_ttl_s tiers above_input_tokens",
    ),
    "ReplyForm": stored(ReplyForm, "frame by_label"),
    "Dataset": stored(Dataset, "examples reported size lengths missing written turns"),
    "Turns": stored(Turns, "conversation number follows gap_s is_opening"),
    "Examples": stored(Examples, "evidence truth asked output_tokens"),
    "Evidence": stored(
        Evidence,
        "seen answers weights signals context width answers_are_outputs roster cut",
        context="input_features",
    ),
    "FieldEvidence": stored(
        FieldEvidence,
        "seen answers weights signals input_features width answers_are_outputs roster cut "
        "optional tops",
    ),
    "Roster": stored(Roster, "samples token_caps reads"),
    "Sketch": stored(InputEncoder, "form projection centre traits probes vocabulary"),
    "Vocabulary": stored(Vocabulary, "hashes counts texts"),
    "ChatVocabulary": stored(ChatVocabulary, "question context"),
    "NumberScale": stored(NumberScale, "mean spread"),
    "Student": stored(Student, "answer labels form reader least_familiar weights bias probes"),
    # Tasks
    "Classes": stored(ClassificationTask, "labels scales top cues weights"),
    "Choices": stored(MultipleChoiceTask, "labels scales top cues weights"),
    "Values": stored(RegressionTask, "mean spread scales lines precisions loss_range"),
    "Texts": stored(
        GenerationTask,
        "short worst best stake prior confidences lengths embeddings loss_range "
        "decisive key_terms cues",
    ),
    "Multilabel": stored(MultilabelTask, "labels scales prior emptiness weights"),
    "ClassWeights": stored(ClassWeights, "deciding judging scale is_balanced log_prior"),
    "Extraction": stored(ExtractionTask, "schema scales trust leaves"),
    "Cues": stored(Cues, "names scales wording"),
    "ReplyReader": stored(ReplyReader, "vocabulary weights centre"),
    "Phrases": stored(Phrases, "pattern"),
    "KeyTerms": stored(KeyTerms, "rarity"),
    "Scales": stored(Scales, "quantiles"),
    "Projection": stored(Projection, "directions centre"),
    # Fusers
    "Fuser": stored(Fuser, "task scorer calibration"),
    "CrossFit": stored(CrossFit, "examples fusers"),
    "Single": stored(Single, "merit trust", merit="solo_quality"),
    "Vote": stored(Vote, ""),
    "Linear": stored(Linear, "between with_target"),
    "Agreement": stored(Agreement, "network"),
    "Confusion": stored(Confusion, "network likelihoods"),
    "Gate": stored(Gate, "network"),
    "Mlp": stored(Mlp, "network"),
    "ByPart": stored(ByPart, "network width"),
    "Neighbours": stored(Neighbours, "index truth"),
    "Index": stored(Index, "points"),
    "Network": stored(Network, "hidden_weights hidden_bias output_weights output_bias"),
    # Planners
    "Folds": stored(Folds, "planners"),
    "Planner": stored(Planner, "fuser forecaster"),
    "Lookahead": stored(Lookahead, "network"),
    "Knn": stored(Knn, "crossfit rows merit", merit="solo_quality"),
    "Calibration": stored(OperatingPoints, "curve shortfalls", shortfalls="quality_gaps"),
    "Curve": stored(Curve, "points singles chosen"),
    "Point": stored(
        Point,
        "rate cost quality calls error opener justified taught_quality if_skipped left_out likely",
        rate="cost_weight",
        opener="first_expert",
    ),
}
