"""Bringing a stored bundle up to the next version of the format."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foe_service.bundle.format import Arrays
from fuser.arrays import Array

Node = dict[str, Any]

_HEDGING = (  # what version 2 looked for in a reply
    r"\b(i (do not|don't|can ?not|can't|am not|could not|couldn't|believe|think)"
    r"|i'm (not|sorry|unable)|not (sure|certain|aware)|unable to|no (reliable|record|information)"
    r"|likely|probably|possibly|may be|verify|could you|unclear)"
)


def _nodes(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict) and "type" in tree:
        yield tree
        tree = list(tree.values())
    for branch in tree if isinstance(tree, list) else ():
        yield from _nodes(branch)


def _from_1(tree: Node, arrays: Arrays) -> None:
    """Version 1 has no samples, token caps, cues, traits, cached tokens or reference."""
    no_cues = {"cues": {"type": "Cues", "names": [], "scales": []}}
    added: dict[str, Node] = {
        "Profile": {"samples": 1, "token_caps": []},
        "Price": {"per_million_cached_input_tokens": None},
        "Examples": {"output_tokens": None},
        "Evidence": {"roster": {"type": "Roster", "samples": [], "token_caps": []}, "cut": None},
        "Sketch": {"traits": [], "probes": {"array": "no probes"}},
        "Classes": no_cues,
        "Choices": no_cues,
        "Texts": no_cues | {"key_terms": None},
        "Point": {"justified": True, "taught_quality": None},
    }
    arrays["no probes"] = np.zeros((0, 0))
    training = tree["training"]["plain"]
    training |= {"reference": None, "by_reference": False, "trained_until": None}
    training |= dict.fromkeys(["labelled_rows", "measured_rows"], training["rows"])
    training |= {"unanswered_rows": 0, "input_kind": None}
    for node in list(_nodes(tree)):
        node |= added.get(node["type"], {})
        if node["type"] == "Texts":
            node["decisive"] = node["short"]
        if node["type"] == "Dataset":
            place = node["size"]["array"]
            size, read = arrays[place], np.fmax.reduce(arrays[node["reported"]["array"]][..., 1], 1)
            # Only its few tokens tell an image, counted as 50,000 bytes, from a text that long.
            images = np.where(read < size / 10, size // 50_000, 0)
            arrays[f"{place}.lengths"] = np.outer(size - 46_000 * images, [1, 0])
            node["lengths"] = {"array": f"{place}.lengths"}
            reported = arrays[place := node["reported"]["array"]]
            arrays[f"{place}.missing"] = np.zeros(reported.shape[:2], bool)
            node["missing"] = {"array": f"{place}.missing"}
            arrays[place] = np.pad(reported, [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)


def _from_2(tree: Node, arrays: Arrays) -> None:
    """Version 2 has no student, vocabulary, reply form, cache writes, tiers or conversations."""
    tree |= {"reply_form": None, "student": None}
    tree["training"]["plain"] |= {"judge": None, "student": None}
    unpriced = ["per_million_cache_write_tokens", "per_million_hour_cache_write_tokens"]
    for node in list(_nodes(tree)):
        if node["type"] == "Meter":
            node["ceiling"] = None
        if node["type"] == "Sketch":
            node["vocabulary"] = None
        if node["type"] in ("Classes", "Choices", "Multilabel"):
            node["weights"] = None
        if node["type"] in ("Profile", "Roster"):
            node["reads"] = []
        if node["type"] == "Cues":
            phrases = {"type": "Phrases", "pattern": _HEDGING}
            node["wording"] = phrases if "hedging" in node["names"] else None
            node["names"] = [name.replace("hedging", "wording") for name in node["names"]]
        if node["type"] == "Point":
            node |= {"if_skipped": [], "left_out": [], "likely": False}
        if node["type"] == "Curve":
            node["chosen"] = None
        if node["type"] == "Extraction":
            _add_nesting(node, tree)
        if node["type"] == "Price":
            node |= dict.fromkeys([*unpriced, "above_input_tokens"])
            node |= {"cache_ttl_s": 300, "tiers": []}
        if node["type"] == "Dataset":
            _add_turns(node, arrays, tree["training"]["plain"]["on_chats"])


def _add_nesting(task: Node, tree: Node) -> None:
    """Leave every field whole."""
    task["leaves"] = "[]"
    for node in _nodes(tree):
        if node["type"] == "FieldEvidence":
            node["tops"] = list(range(len(json.loads(task["schema"])["properties"])))


def _add_turns(dataset: Node, arrays: Arrays, on_chats: bool) -> None:
    place = dataset["reported"]["array"]
    reported, size = arrays[place], arrays[dataset["size"]["array"]]
    arrays[place] = np.pad(reported, [(0, 0), (0, 0), (0, 2)], constant_values=np.nan)
    rows = np.arange(len(size))
    # Which chats opened a conversation was not kept. The shortest are the likeliest to have.
    longest_opening = np.quantile(size, 0.1) if on_chats and len(size) else np.inf
    turns: Arrays = {"conversation": rows, "number": rows, "is_opening": size <= longest_opening}
    turns |= {"follows": np.full(len(rows), -1), "gap_s": np.zeros(len(rows))}

    def stored(name: str, array: Array) -> Node:
        arrays[f"{place}.{name}"] = array
        return {"array": f"{place}.{name}"}

    dataset["written"] = stored("written", np.full(reported.shape[:2], np.nan))
    dataset["turns"] = {"type": "Turns"} | {key: stored(key, each) for key, each in turns.items()}


# Entry n rewrites the tree and the arrays of version n, in place, as those of version n + 1.
MIGRATIONS: dict[int, Callable[[Node, Arrays], None]] = {1: _from_1, 2: _from_2}
