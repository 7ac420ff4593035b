"""Whether a config can serve a bundle: an error where it cannot, a warning where it has drifted."""

import logging

from experts.core.parsing.schemas import Schema, disallowed
from foe_service.bundle.bundle import Bundle
from foe_service.config.loader import Config

log = logging.getLogger(__name__)


def _differing(one: Schema, other: Schema) -> str | None:
    """A field that differs in more than its description or its place."""
    only_in_one = min(one["properties"].keys() ^ other["properties"].keys(), default=None)
    return only_in_one or disallowed(one, other) or disallowed(other, one)


def check_compatible(bundle: Bundle, config: Config) -> None:
    if not config.experts.keys() & bundle.names:
        raise config.error(
            ("experts",),
            f"the bundle knows the experts {', '.join(bundle.names)}, and the config lists none of "
            "them; pass the config it was trained with, or train again",
        )
    for key in ("task", "answer_pattern"):
        if (given := getattr(config.settings, key)) != (trained := bundle.settings[key]):
            message = (
                f"`{key}` is {given!r}, and the bundle was trained with {trained!r}; train again"
            )
            raise config.error((key,), message)
    if differing := set(config.settings.labels) ^ set(bundle.settings["labels"]):
        raise config.error(
            ("labels",),
            f"only one of the config and the bundle has the label {min(differing)!r}; pass the "
            "config it was trained with, or train again",
        )
    schema, known = config.settings.json_schema, bundle.settings.get("json_schema")
    if schema and known and (field := _differing(schema, known)):
        raise config.error(
            ("schema",),
            f"the field {field!r} is not as the bundle was trained with it; pass the config it "
            "was trained with, or train again",
        )
    for name in sorted(config.experts.keys() - bundle.names) if bundle.is_trained else ():
        log.warning(
            "The bundle does not know the expert %s: collect and train again to use it", name
        )
    for expert in bundle.experts:
        spec = config.experts.get(expert.name)
        if spec and spec.samples > expert.samples:
            log.warning(
                "The bundle knows only %d of the `samples` of %s: collect and train again",
                *(expert.samples, expert.name),
            )
        if spec and expert.changed(spec.fingerprint):
            log.warning(
                "%s has changed since training: run `foe collect --refresh %s` and train again",
                *(expert.name, expert.name),
            )
