"""Fit TRACER and route with it. It needs an old NumPy, so this runs in an environment of its own.

The folder holds `traces.jsonl`, `train.npy` and `test.npy`. For each target, it prints the label of
each test row, or null where the row goes to the teacher.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tracer

TREES = ("dt", "rf", "et", "gbt", "xgb")  # which its own command leaves out too

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for target in map(float, sys.argv[2:]):
        config = tracer.FitConfig(target, (target,), verbose=False, skip_candidates=TREES)
        tracer.fit(
            folder / "traces.jsonl", folder / str(target), np.load(folder / "train.npy"), config
        )
        routed = tracer.load_router(folder / str(target)).predict_batch(
            np.load(folder / "test.npy")
        )
        pairs = zip(routed["labels"], routed["handled"], strict=True)
        print(json.dumps([label if is_handled else None for label, is_handled in pairs]))
