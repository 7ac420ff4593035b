"""Tiny models and their fine-tunes on disk, and `foe merge` run on them."""

import json
from copy import deepcopy

import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

LABELS = ["negative", "neutral", "positive"]
SMALL = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 2, "vocab_size": 8}
TOKENS = torch.tensor([[1, 2, 3]])

transformers.logging.disable_progress_bar()


def bert(kind="BertForSequenceClassification", labels=LABELS, **settings):
    settings = SMALL | {"num_hidden_layers": 1, "id2label": dict(enumerate(labels))} | settings
    return getattr(transformers, kind)(transformers.BertConfig(**settings))


def llama(**settings):
    config = transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1} | settings)
    return transformers.LlamaForCausalLM(config)


def tuned(model, seed):
    model = deepcopy(model)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def tokenizer(words, chat_template=None):
    vocabulary = {word: i for i, word in enumerate(["?", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="?", chat_template=chat_template
    )


class Workdir:
    """A folder of models, with a recipe beside them and the result in `out`."""

    def __init__(self, folder, foe):
        torch.manual_seed(0)
        self.folder = folder
        self.foe = foe
        self.out = folder / "out"

    def save(self, **named):
        for name, parts in named.items():
            for part in parts if isinstance(parts, tuple) else [parts]:
                part.save_pretrained(self.folder / name)

    def weights(self, name):
        return load_file(self.folder / name / "model.safetensors", backend="pread")

    def rewrite(self, name, tensors):
        save_file(tensors, self.folder / name / "model.safetensors", {"format": "pt"})

    def config(self, name):
        return json.loads((self.folder / name / "config.json").read_text())

    def loaded(self, name="out"):
        kind = getattr(transformers, self.config(name)["architectures"][0])
        model, report = kind.from_pretrained(self.folder / name, output_loading_info=True)
        assert not any(report.values())
        return model

    def run(self, method, *models, flags=(), **keys):
        """Run `foe merge`. A model is a name, or a name and its parameters."""
        entries = [m if isinstance(m, tuple) else (m, None) for m in models]
        listed = [{"model": name, "parameters": parameters} for name, parameters in entries]
        recipe = {"merge_method": method} | ({"models": listed} if listed else {}) | keys
        (self.folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        return self.foe("merge", self.folder / "recipe.yaml", "-o", self.out, *flags)

    def merge(self, *arguments, **keys):
        ran = self.run(*arguments, **keys)
        assert ran.status == 0, ran.stderr
        return self.weights("out")

    def refusal(self, *arguments, **keys):
        """Check that a merge fails and leaves every file as it was, and return its message."""
        before = self.files()
        ran = self.run(*arguments, **keys)
        assert ran.status == 2
        assert self.files() == before
        return ran.stderr

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.name != "recipe.yaml")
        return {path: path.is_file() and path.read_bytes() for path in paths}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-5)
