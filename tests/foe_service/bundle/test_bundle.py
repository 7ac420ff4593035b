import json
import shutil
from dataclasses import fields

import numpy as np
import pytest

from foe_service.bundle import folder as bundle_folder
from foe_service.bundle.folder import load_bundle, save_bundle
from foe_service.bundle.format import STORED, VERSION
from foe_service.bundle.migrations import MIGRATIONS
from foe_service.core import files
from foe_service.core.errors import InputError
from foe_service.training.pipeline import FORECASTERS
from fuser.selection import SCORERS
from tests.support import crowd
from tests.support.manual import ROOT

FIXTURES = ROOT / "tests/fixtures"
RELEASED = sorted(FIXTURES.glob("v*/*"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def small(tmp_path):
    return crowd.write_lines(tmp_path / "small.jsonl", crowd.records(120))


@pytest.mark.slow
def test_one_seed_writes_the_same_bytes_and_another_replaces_them(project, foe, small, tmp_path):
    def trained(seed):
        ran = foe("train", small, "-c", project.config, "-o", tmp_path / "bundle", "--seed", seed)
        assert "everyone fused" in ran.stdout
        return contents(tmp_path / "bundle")

    first, other, again = trained(1), trained(2), trained(1)
    assert first == again != other
    assert len(other) == 3


def test_a_bundle_is_json_and_arrays_and_holds_no_input_or_path(project, bundle, tmp_path):
    save_bundle(bundle, tmp_path)
    assert contents(tmp_path).items() < contents(project.bundle).items()
    manifest = (tmp_path / "manifest.json").read_text()
    assert json.loads(manifest)["version"] == VERSION
    assert not any(text in manifest for text in ("ticket", "crowd", str(project.config.parent)))
    with np.load(next(tmp_path.glob("*.npz")), allow_pickle=False) as arrays:
        assert {array.dtype.kind for array in arrays.values()} <= set("bif")


@pytest.mark.parametrize("failing", [1, 2])
def test_a_save_that_dies_leaves_the_old_bundle(project, tmp_path, monkeypatch, failing):
    shutil.copytree(FIXTURES / "v1/classify/bundle", tmp_path, dirs_exist_ok=True)
    syncs = iter(range(1, 9))

    def fsync(descriptor):
        if next(syncs) == failing:
            raise OSError("No space left on device")

    monkeypatch.setattr(files.os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        save_bundle(load_bundle(project.bundle), tmp_path)
    assert load_bundle(tmp_path).training == load_bundle(FIXTURES / "v1/classify/bundle").training


def edited(folder, edit):
    shutil.copytree(FIXTURES / "v1/classify/bundle", folder, dirs_exist_ok=True)
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda m: m.update(version=VERSION + 1, sha256=None), f"format version {VERSION + 1}"),
        (lambda m: m["bundle"]["sketch"].update(type="Embedder"), "`Embedder`"),
        (lambda m: m["bundle"]["experts"][0].update(caps=[1]), "`Profile.caps`"),
        (lambda m: m["bundle"]["settings"]["plain"].update(later=1), "`later`"),
    ],
)
def test_a_bundle_from_a_later_release_asks_for_an_upgrade(tmp_path, edit, named):
    with pytest.raises(InputError, match=f"{named}.*upgrade foe-service"):
        load_bundle(edited(tmp_path, edit))


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.update(version="1"),
        lambda m: m.update(version=0),
        lambda m: m["bundle"].pop("folds"),
    ],
)
def test_a_damaged_manifest_is_called_so(tmp_path, edit):
    with pytest.raises(InputError, match="is damaged"):
        load_bundle(edited(tmp_path, edit))


def test_migrations_run_in_order_from_the_stored_version(tmp_path, monkeypatch):
    def scale(tree, arrays):
        tree["experts"][0]["merit"] *= 10

    def shift(tree, arrays):
        tree["experts"][0]["merit"] += 1

    folder = edited(tmp_path, lambda manifest: manifest["bundle"]["experts"][0].update(merit=0.5))
    monkeypatch.setattr(bundle_folder, "VERSION", VERSION + 2)
    monkeypatch.setattr(
        bundle_folder, "MIGRATIONS", MIGRATIONS | {VERSION: scale, VERSION + 1: shift}
    )
    assert load_bundle(folder).experts[0].solo_quality == 6


def test_the_format_stores_every_field_and_the_fixtures_hold_every_class():
    manifests = "".join((folder / "bundle/manifest.json").read_text() for folder in RELEASED)
    for name, (kind, attributes) in STORED.items():
        assert list(attributes.values()) == [
            f.name for f in fields(kind) if "derived" not in f.metadata
        ]
        assert f'"type": "{name}"' in manifests or name == "Phrases"  # which a migration adds
    assert {*SCORERS.values(), *FORECASTERS.values()} <= {kind for kind, _ in STORED.values()}


@pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob(f"v{VERSION}/*")), ids=lambda folder: folder.name
)
def test_a_bundle_is_saved_again_under_the_names_that_it_was_released_with(folder, tmp_path):
    def stored(bundle):
        with np.load(next(bundle.glob("*.npz"))) as file:
            arrays = {name: array.tobytes() for name, array in file.items()}
        return json.loads((bundle / "manifest.json").read_text())["bundle"], arrays

    save_bundle(load_bundle(folder / "bundle"), tmp_path)
    assert stored(tmp_path) == stored(folder / "bundle")


def assert_holds(new, old, place=""):
    """A later release may add fields, and another processor may round differently."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key], f"{place}.{key}")
    elif isinstance(old, list):
        for i, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{place}.{i}")
    else:
        assert new == pytest.approx(old, abs=1e-4), place


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: str(folder.relative_to(FIXTURES)))
def test_every_released_bundle_opens_and_answers_as_it_did(foe, folder):
    then = list(map(json.loads, (folder / "predictions.jsonl").read_text().splitlines()))
    assert len(then) >= 5
    most = load_bundle(folder / "bundle").operating_points.curve.frontier[-1].cost
    for old in then:
        # Version 1 spent a whole budget, also where that bought nothing.
        flag, value, *_ = *old["policy"].split(), "", ""
        if folder.parent.name == "v1" and flag == "--budget" and float(value) > most:
            continue
        flags = old["policy"].split() + ["--all"] * (flag == "--max-cost")  # as it then meant
        ran = foe("predict", folder / "bundle", folder / "records.jsonl", *flags)
        now = list(map(json.loads, ran.stdout.splitlines()))
        assert_holds(now, old["predictions"], old["policy"])


def test_the_published_fuser_and_planner_train_save_and_answer(project, foe, small, tmp_path):
    flags = ("--fuser", "neighbours", "--planner", "knn")
    assert foe("train", small, "-c", project.config, "-o", tmp_path / "knn", *flags).status == 0
    unseen = crowd.write_lines(tmp_path / "unseen.jsonl", crowd.records(100, start=9000))
    ran = foe("predict", tmp_path / "knn", unseen, "--budget", 5.1)
    predictions = [json.loads(line) for line in ran.stdout.splitlines()]
    assert {p["queried"][0] for p in predictions if p["stop"] != "all"} == {"dear"}
    assert np.mean([p["output"] == crowd.row(f"ticket {p['id']}")[0] for p in predictions]) > 0.8
    assert "note" not in predictions[0]
    assert "over budget" in foe("predict", tmp_path / "knn", unseen, "--budget", 1).stdout
