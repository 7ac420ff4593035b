"""Lay out a project on a task-by-domain grid: three groups of digits, under three distortions.

A small ViT learns all ten digits undistorted, and one copy is fine-tuned for each cell of the
diagonal. Those three cells are held in: they are all that `examples.jsonl` shows. `test.jsonl` has
the six unseen cells as well. No image serves in two of the four roles.

The digits are those of E. Alpaydin and C. Kaynak (UCI, CC BY 4.0), as shipped with scikit-learn.
"""

import argparse
import base64
import copy
import io
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_digits

from foe_service.core.files import write_json_lines

SIDE, BATCH = 16, 64
RNG = np.random.default_rng(0)
TASKS = {"low": [0, 1, 2], "middle": [3, 4, 5], "high": [6, 7, 8, 9]}
DOMAINS = {
    "noisy": lambda images: images + RNG.normal(0, 0.25, images.shape),
    "tilted": lambda images: ndimage.rotate(images, 35, (1, 2), reshape=False, order=1),
    "faint": lambda images: 0.4 + 0.25 * images,
}
HELD_IN = list(zip(TASKS, DOMAINS, strict=True))


def fit(model, images, labels, classes: list[int], distort, steps: int, rate: float) -> None:
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, steps // 10, steps)
    for _ in range(steps):
        rows = RNG.choice(np.flatnonzero(np.isin(labels, classes)), BATCH)
        shifted = np.roll(images[rows], RNG.integers(-1, 2, 2), (1, 2))
        pixels = torch.tensor(distort(shifted).clip(0, 1) * 2 - 1).float()
        logits = model(pixels[:, None].expand(-1, 3, -1, -1)).logits
        torch.nn.functional.cross_entropy(logits, torch.tensor(labels[rows])).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()


def save(model, folder: Path) -> None:
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=SIDE).save_pretrained(folder)


def examples(images, labels, cells):
    for task, domain in cells:
        own = np.isin(labels, TASKS[task])
        for image, label in zip(DOMAINS[domain](images[own]), labels[own], strict=True):
            Image.fromarray(np.uint8(image.clip(0, 1) * 255)).save(file := io.BytesIO(), "PNG")
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            yield {"input": {"image": url}, "target": str(label), "task": task, "domain": domain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    folder = parser.parse_args().output
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()

    digits = load_digits()
    images = ndimage.zoom(digits.images / 16, (1, 2, 2), order=1)
    parts = np.split(RNG.permutation(len(images)), [400, 750, 1400])
    for_base, for_experts, for_fuser, for_test = ((images[p], digits.target[p]) for p in parts)

    labels = [str(digit) for digit in range(10)]
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    base = transformers.ViTForImageClassification(
        transformers.ViTConfig(
            image_size=SIDE,
            patch_size=4,
            num_hidden_layers=2,
            id2label=dict(enumerate(labels)),
            **shape,
        )
    )
    fit(base, *for_base, list(range(10)), lambda clean: clean, steps=1500, rate=2e-3)
    save(base, folder / "base")

    experts = {}
    for task, domain in HELD_IN:
        model, name = copy.deepcopy(base), f"{task}-{domain}"
        model.classifier.requires_grad_(False)
        fit(model, *for_experts, TASKS[task], DOMAINS[domain], steps=150, rate=2e-4)
        save(model, folder / "models" / name)
        where = {"model": f"./models/{name}", "domain": f"{task}/{domain}"}
        experts[name] = {"kind": "transformers", **where}
    experts["base"] = {"kind": "transformers", "model": "./base"}
    config = {"task": "classify", "labels": labels, "read_input": False, "experts": experts}
    (folder / "foe.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    write_json_lines(folder / "examples.jsonl", examples(*for_fuser, HELD_IN))
    everywhere = [(task, domain) for task in TASKS for domain in DOMAINS]
    write_json_lines(folder / "test.jsonl", examples(*for_test, everywhere))


if __name__ == "__main__":
    main()
