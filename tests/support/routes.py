"""Projects behind a gateway file: a classifier, and copies of it with no bundle."""

import json
import shutil

from tests.support import crowd

SECRETS = {"FOE_API_KEY": "boss", "SEARCH": "s", "MAIL": "m"}
KEYS = {"search": {"key_env": "SEARCH", "limit": 100}, "mail": {"key_env": "MAIL"}}


def project_in(folder, bundle=None, more=""):
    """Returns its entry for a gateway file in the folder above."""
    folder.mkdir(exist_ok=True)
    path = crowd.write_config(folder)
    path.write_text(f"{path.read_text()}reference: dear\n{more}")
    entry = {"config": f"{folder.name}/foe.yaml"}
    if bundle:
        shutil.copytree(bundle, folder / "bundle", dirs_exist_ok=True)
        entry["bundle"] = f"{folder.name}/bundle"
    return entry


def write_gateway(folder, routes, **more):
    (draft := folder / "draft.yaml").write_text(json.dumps({"routes": routes} | more))
    return draft.replace(folder / "gateway.yaml")
