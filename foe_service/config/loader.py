"""Reading `foe.yaml`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from experts.core.calls import Call, samples_of
from experts.core.parsing.parser import OutputParser
from experts.core.price import Price
from experts.core.types import as_name
from experts.specs.base import Spec
from experts.specs.kinds import KINDS, StudentSpec
from foe_service.config.extraction import read_schema, with_schema
from foe_service.config.prices import with_prices
from foe_service.config.readers import check_reads, stages_of
from foe_service.config.settings import Key, OverallLimit, Settings, read_keys, read_limit
from foe_service.config.yaml_reader import MAPPING, Place, YamlReader, error_at
from foe_service.core.errors import InputError, suggestion
from foe_service.core.inputs import plain
from foe_service.core.policy import Policy

JUDGE, STUDENT = "judge", "student"

# The top-level keys that are not among the `Settings`, as the manual describes them.
OTHER_KEYS = {
    "experts": "Each expert's settings, under its name.",
    "reference": "The expert that you rely on today. It answers until there is a bundle.",
    "aliases": "Other names that a request's `model` may give, such as `[gpt-4o]`.",
    "policy": "The policy of requests that give none.",
    "keys": "A gateway's named keys.",
    "limit": "A gateway's overall limit on spend.",
    JUDGE: "A model that scores texts.",
}
_INNER_KEYS = (*Price.__dataclass_fields__, *OTHER_KEYS, "schema")


@dataclass(frozen=True)
class Config:
    """A checked `foe.yaml`, which knows the line of each key."""

    settings: Settings
    experts: Mapping[str, Spec]
    path: Path = Path("foe.yaml")
    lines: Mapping[Place, int] = field(default_factory=dict)
    judge: Spec | None = None  # not among the settings, which go into bundles
    aliases: tuple[str, ...] = ()  # other model names that the chat routes answer to
    reference: str | None = None  # the expert that the user relies on today
    keys: Mapping[str, Key] = field(default_factory=dict)
    limit: OverallLimit | None = None
    policy: Policy | None = None  # of the requests that give none

    def with_reference(self, name: str | None) -> Self:
        """With the one that --reference names, if any."""
        if name is not None and name not in self.experts:
            hint = suggestion(name, self.experts)
            raise InputError(f"--reference: no expert is called {name!r}{hint}")
        config = replace(self, reference=name or self.reference)
        check_reads(config.experts, config.reference, config.error)
        return config

    def only(self, names: Collection[str]) -> Self:
        """With no other experts, and so with no reference or reader that needs another."""
        experts = {
            n: spec for n, spec in self.experts.items() if {n, *self.drafts_of(n)} <= set(names)
        }
        reference = self.reference if self.reference in experts else None
        settings = self.settings
        if self.has_student and STUDENT not in experts:
            settings = settings.model_copy(update={"student": False})
        return replace(self, settings=settings, experts=experts, reference=reference)

    @cached_property
    def stages(self) -> list[list[str]]:
        """The experts, in groups that can be asked side by side: drafts before their readers."""
        return stages_of(self.experts)

    def drafts_of(self, name: str) -> set[str]:
        """Return all the experts that must answer before this one."""
        return {
            each for draft in self.experts[name].reads for each in (draft, *self.drafts_of(draft))
        }

    @property
    def has_student(self) -> bool:
        """Whether a bundle's student is among its experts."""
        return isinstance(self.experts.get(STUDENT), StudentSpec)

    @property
    def wants_student(self) -> bool:
        settings = self.settings
        is_free = STUDENT not in self.experts or self.has_student
        return settings.student and settings.read_input and settings.kind.has_student and is_free

    def with_student(self, version: str | None) -> Self:
        """With that version of the student as its last expert, or else with none of ours."""
        experts = {n: spec for n, spec in self.experts.items() if not isinstance(spec, StudentSpec)}
        if version and self.wants_student:
            experts[STUDENT] = StudentSpec(version=version)
        return self if experts == self.experts else replace(self, experts=experts)

    @property
    def folder(self) -> Path:
        """What the paths in it are relative to."""
        return self.path.parent.resolve()

    @cached_property
    def plain_parser(self) -> OutputParser:
        """For targets, and for outputs that have been through their `label_map` already."""
        return self.settings.parser({})

    @cached_property
    def calls(self) -> dict[str, Call]:
        """Each call, by the name that its output goes by. An expert's samples are side by side."""
        each = (samples_of(name, spec.samples) for name, spec in self.experts.items())
        return {sample.name: sample for samples in each for sample in samples}

    @cached_property
    def parsers(self) -> dict[str, OutputParser]:
        """For each of the `calls`."""
        own = {name: self.settings.parser(spec.label_map) for name, spec in self.experts.items()}
        return {name: own[sample.expert] for name, sample in self.calls.items()}

    def error(self, place: Place, message: str) -> InputError:
        return error_at(self.path, self.lines, place, message)


def load_config(path: Path) -> Config:
    document = YamlReader(path, _INNER_KEYS)
    return _config(document, document.read(if_absent="name the config with -c"))


def config_of(given: Mapping[str, Any]) -> Config:
    """From the keys of a `foe.yaml`. An expert may be a function, or have one as its `call`."""
    data = plain(given)
    if isinstance(data.get("labels"), list | range):
        data["labels"] = list(map(as_name, data["labels"]))
    if isinstance(data.get("experts"), dict):
        data["experts"] = {str(name): _as_typed(entry) for name, entry in data["experts"].items()}
    data[JUDGE] = _as_typed(data.get(JUDGE))
    return _config(YamlReader(MAPPING, _INNER_KEYS), data)


def _as_typed(entry: Any) -> Any:
    entry = {"call": entry} if callable(entry) else entry
    if isinstance(entry, dict) and callable(entry.get("call")):
        entry = {"kind": "python"} | entry
    if isinstance(entry, dict) and isinstance(entry.get("label_map"), dict):
        entry["label_map"] = {as_name(k): as_name(v) for k, v in entry["label_map"].items()}
    return entry


def _config(document: YamlReader, data: Any) -> Config:
    if not isinstance(data, dict):
        raise document.error((), "expected the keys `task`, `labels` and `experts`")
    if "routes" in data:
        message = "this is a gateway file; name one route's own config, or pick it with --route"
        raise document.error(("routes",), message)
    listed, judge = data.pop("experts", None), data.pop(JUDGE, None)
    aliases = data.pop("aliases", None) or []
    if not isinstance(aliases, list) or not all(isinstance(name, str) for name in aliases):
        raise document.error(("aliases",), "`aliases` should list model names, such as [gpt-4o]")
    reference, keys = data.pop("reference", None), read_keys(document, data.pop("keys", None))
    limit, policy = read_limit(document, data.pop("limit", None)), _policy(document, data)
    data["schema"] = read_schema(document, data.get("schema"))
    settings = document.validate(Settings, data, ())
    if not isinstance(listed, dict) or not listed:
        raise document.error(
            ("experts",), "`experts` should map each expert's name to its settings"
        )
    entries: dict[Place, Any] = {("experts", name): entry for name, entry in listed.items()}
    entries |= {} if judge is None else {(JUDGE,): judge}
    specs = {place: _spec(document, place, entry) for place, entry in entries.items()}
    settings, specs = with_prices(document, settings, specs)
    experts = {name: with_schema(settings.json_schema, specs["experts", name]) for name in listed}
    judge = specs.get((JUDGE,))
    if reference not in (None, *experts):
        hint = suggestion(str(reference), experts)
        raise document.error(("reference",), f"reference: no expert is called {reference!r}{hint}")
    config = Config(settings, experts, document.path, document.lines, judge, tuple(aliases))
    config = replace(config, reference=reference, keys=keys, limit=limit, policy=policy)
    _check_labels(config)
    _check_samples(config)
    check_reads(experts, reference, config.error)
    _check_judge(config)
    return config


def _policy(document: YamlReader, data: dict[str, Any]) -> Policy | None:
    given = data.pop("policy", None)
    if not isinstance(given, dict | None):
        raise document.error(("policy",), "`policy` should have the form {budget: 2}")
    return document.validate(Policy, given, ("policy",)) if given else None


def _spec(document: YamlReader, place: Place, entry: Any) -> Spec:
    entry = entry or {}
    if not isinstance(entry, dict):
        raise document.error(
            place, f"{'.'.join(map(str, place))} should hold settings, such as `kind`"
        )
    kind, kinds = entry.get("kind"), [known for known in KINDS if known]
    if kind not in (None, *kinds):
        message = f"unknown kind {kind!r}: the kinds are {', '.join(kinds)}"
        raise document.error((*place, "kind"), message + suggestion(str(kind), kinds))
    if kind is None:
        key = next((key for key in entry if key not in Spec.model_fields), "")
        if takers := " or ".join(known for known in kinds if key in KINDS[known].model_fields):
            raise document.error((*place, key), f"`{key}` needs `kind: {takers}` beside it")
    return document.validate(KINDS[kind], entry, place)


def _check_labels(config: Config) -> None:
    labels = config.settings.labels
    positions: dict[str, int] = {}
    for i, label in enumerate(labels):
        if positions.setdefault(label, i) != i:
            raise config.error(("labels", i), f"the label {label!r} is listed twice")
    for name, spec in config.experts.items():
        for theirs, ours in spec.label_map.items():
            if ours not in labels:
                raise config.error(
                    ("experts", name, "label_map", theirs),
                    f"{theirs!r} maps to {ours!r}, which is not in `labels`"
                    + suggestion(ours, labels),
                )


def _check_samples(config: Config) -> None:
    for name, spec in config.experts.items():
        for sample in samples_of(name, spec.samples)[1:]:
            if sample.name in config.experts:
                message = f"{sample.name!r} is the name of a sample of {name!r}; rename the expert"
                raise config.error(("experts", sample.name), message)
    if config.judge and config.judge.samples > 1:
        raise config.error((JUDGE, "samples"), "`samples` has no meaning for the judge")


def _check_judge(config: Config) -> None:
    if config.judge is None:
        return
    if config.settings.kind.answer != "text":
        raise config.error(
            (JUDGE,), f"`judge` has no meaning for the task `{config.settings.task}`"
        )
    if config.judge.reads:
        raise config.error((JUDGE, "reads"), "`reads` has no meaning for the judge")
    if config.judge.kind is None:
        raise config.error((JUDGE,), "the judge needs a `kind`")
    if JUDGE in config.experts:
        raise config.error(("experts", JUDGE), "with a `judge`, no expert may have that name")
