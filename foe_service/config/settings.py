"""The parts of `foe.yaml` that are about no one expert: the task's settings, `keys` and `limit`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from experts.core.errors import SetupError
from experts.core.parsing.labels import Labels
from experts.core.parsing.parser import OutputParser
from experts.core.parsing.schemas import Schema, check_schema
from experts.core.tasks import TASKS, TaskKind
from experts.core.types import STRICT, Amount, as_name
from foe_service.config.yaml_reader import YamlReader
from foe_service.core.errors import suggestion

METRICS = ("exact_match", "rouge2", "rougeL", "chrf", "recorded", "domain", "agreement")
_TASK_NAME = GetPydanticSchema(lambda _, schema_of: schema_of(Literal[*TASKS]))
_WEIGHT = TypeAdapter[float](Annotated[float, Field(gt=0, le=1e6)])
UNNAMED = "default"  # the name of callers with a key from FOE_API_KEY, or with none

Period = Literal["day", "month", "total"]
NAME = r"\w[\w.@-]{0,63}"  # of a key or a route


class Settings(BaseModel):
    """The task, and how its answers are read and judged."""

    model_config = STRICT | ConfigDict(
        frozen=True, populate_by_name=True, use_attribute_docstrings=True
    )

    task: Annotated[str, _TASK_NAME]
    """`classify`, `choose`, `regress`, `generate`, `multilabel` or `extract`."""
    labels: Annotated[tuple[str, ...], Field(min_length=2)] = ()
    """The classes, for `classify`, `choose` and `multilabel`."""
    json_schema: Schema | None = Field(default=None, alias="schema")
    """A JSON Schema, or the name of its file, for `extract`.

    The field has another name because pydantic has a `schema` of its own.
    """
    metric: str | None = None
    """How a text is scored, for `generate`."""
    answer_pattern: str | None = None
    """A regular expression whose group is the answer in a text."""
    loss_range: Annotated[float, Field(gt=0)] | None = None
    """The bound that `tolerance` needs where quality has none."""
    class_weights: Literal["balanced"] | dict[str, float] | None = None
    """`balanced`, or weights for the labels whose mistakes matter more."""
    read_input: bool = True
    """Whether the fuser, the planner and a student may read the input."""
    student: bool = True
    """Whether to train a student, and to ask the one that a bundle has."""
    encoder: Annotated[str, Field(min_length=1)] | None = None
    """A sentence encoder to read texts with, as a name on the hub or a folder."""
    currency: Annotated[str, Field(pattern=r"^[^\s<>]{1,12}$")] | None = None
    """The unit of the prices, for display. Catalogue prices make it `USD`."""

    @model_validator(mode="before")
    @classmethod
    def _letters_by_default(cls, data: dict[str, Any]) -> dict[str, Any]:
        kind = TASKS.get(str(data.get("task")))
        return ({"labels": kind.option_letters} if kind and kind.option_letters else {}) | data

    @field_validator("json_schema")
    @classmethod
    def _describes_fields(cls, schema: Schema | None) -> Schema | None:
        try:
            if schema is not None:
                check_schema(schema)
        except SetupError as error:
            raise ValueError(str(error)) from None
        return schema

    @field_validator("metric")
    @classmethod
    def _known_metric(cls, metric: str | None) -> str | None:
        if metric is not None and metric not in METRICS and ":" not in metric:
            raise ValueError(
                f"{metric!r} is not one of {', '.join(METRICS)} or module:function"
                + suggestion(metric, METRICS)
            )
        return metric

    @field_validator("class_weights", mode="before")
    @classmethod
    def _weighs_labels(cls, weights: Any, info: ValidationInfo) -> Any:
        if weights is None or weights == "balanced":
            return weights
        if not isinstance(weights, Mapping) or not weights:
            raise ValueError("should be `balanced`, or give labels weights, as in {fraud: 20}")
        labels, checked = info.data.get("labels", ()), {}
        for label, weight in zip(map(as_name, weights), weights.values(), strict=True):
            if labels and label not in labels:
                raise ValueError(f"{label!r} is not in `labels`{suggestion(str(label), labels)}")
            try:
                checked[label] = _WEIGHT.validate_python(weight)
            except ValidationError:
                message = f"the weight of {label!r} should be a positive number, up to a million"
                raise ValueError(f"{message}, not {weight!r}") from None
        return checked

    @field_validator("answer_pattern")
    @classmethod
    def _has_a_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and not re.compile(pattern).groups:
                raise ValueError("needs a group in parentheses around the answer")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _fits_the_task(self) -> Self:
        has_labels = self.kind.has_labels
        if has_labels and not self.labels:
            raise ValueError("the key 'labels' is missing")
        if self.labels and not has_labels:
            raise ValueError(f"`labels` has no meaning for the task `{self.task}`")
        if self.kind.answer == "fields" and not self.json_schema:
            raise ValueError("the key 'schema' is missing")
        if self.json_schema and self.kind.answer != "fields":
            raise ValueError(f"`schema` has no meaning for the task `{self.task}`")
        if self.metric and self.kind.quality:
            raise ValueError(f"`metric` has no meaning for the task `{self.task}`")
        if self.class_weights and (not has_labels or self.kind.option_letters):
            raise ValueError("`class_weights` is for the tasks `classify` and `multilabel`")
        if self.encoder and not self.read_input:
            raise ValueError("`encoder` has no meaning with `read_input: false`")
        return self

    @property
    def kind(self) -> TaskKind:
        return TASKS[self.task]

    @property
    def takes_any_text(self) -> bool:
        """Elsewhere an answer is read out of the text, so there may be none in it."""
        return self.kind.answer == "text" and self.answer_pattern is None

    def parser(self, label_map: Mapping[str, str]) -> OutputParser:
        pattern = re.compile(self.answer_pattern, re.MULTILINE) if self.answer_pattern else None
        return OutputParser(self.kind, Labels(self.labels, label_map), pattern, self.json_schema)


class Key(BaseModel):
    """One named key. Its secret stays in the environment."""

    model_config = STRICT | ConfigDict(frozen=True, use_attribute_docstrings=True)

    key_env: str = Field(repr=False)
    """The environment variable that holds the secret, or several with commas between."""
    limit: Amount | None = None
    """The most that the key may spend in a period. It needs a store."""
    period: Period = "month"
    """`day`, `month` or `total`, in UTC."""

    @model_validator(mode="after")
    def _names_a_variable(self) -> Self:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.key_env):  # it may be the secret, so is not shown
            raise ValueError(
                "`key_env` should name an environment variable, with no $, and not hold the key"
            )
        return self


class OverallLimit(BaseModel):
    """The most that a gateway spends: on every route and key, and on audits and probes."""

    model_config = STRICT | ConfigDict(use_attribute_docstrings=True)

    amount: Amount
    """The most that the gateway may spend in a period, including audits and probes."""
    period: Period = "month"
    """As for a key."""


def read_limit(document: YamlReader, given: Any) -> OverallLimit | None:
    if not isinstance(given, dict | None):
        raise document.error(
            ("limit",), "`limit` should have the form {amount: 500, period: month}"
        )
    return None if given is None else document.validate(OverallLimit, given, ("limit",))


def read_keys(document: YamlReader, listed: Any) -> dict[str, Key]:
    listed = listed or {}
    if not isinstance(listed, dict) or not all(isinstance(v, dict) for v in listed.values()):
        message = "`keys` should map names to settings, such as search: {key_env: SEARCH_KEY}"
        raise document.error(("keys",), message)
    for name, entry in listed.items():
        if name == UNNAMED or not re.fullmatch(NAME, name):
            message = f"a key's name is up to 64 letters, digits, . @ - or _, and not {UNNAMED!r}"
            raise document.error(("keys", name), message)
        if "key" in entry:
            message = "a secret stays out of the config; name its environment variable in `key_env`"
            raise document.error(("keys", name, "key"), message)
        if entry.get("limit") is None and entry.keys() & {"limit", "period"}:
            message = "`limit` needs an amount; for no limit, leave it and `period` out"
            raise document.error(("keys", name), message)
    return {name: document.validate(Key, entry, ("keys", name)) for name, entry in listed.items()}
