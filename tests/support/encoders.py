"""A miniature sentence encoder, which knows that many rare words come in two meanings."""

import json
from hashlib import md5

import torch
from transformers import BertConfig, BertModel, BertTokenizer

SYNONYMS = {
    easy: [md5(f"{easy}{n}".encode()).hexdigest()[:10] for n in range(2000)]
    for easy in (False, True)
}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def write_encoder(folder, seed=0, pooling=None, last_module="Normalize"):
    """With `pooling`, in the layout of sentence-transformers."""
    words = [*SPECIAL, *SYNONYMS[False], *SYNONYMS[True]]
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 64}
    model = BertModel(
        BertConfig(vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes)
    )
    with torch.no_grad():
        model.embeddings.word_embeddings.weight[-len(SYNONYMS[True]) :, 0] += 0.2
    model.save_pretrained(folder)
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    if pooling is not None:
        kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Last": last_module}
        modules = [
            {"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir(exist_ok=True)
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def by_meaning(rng, easy):
    """A kind of traffic. Hardly a word comes twice, and its spelling tells nothing."""
    return {"messages": [{"role": "user", "content": f"{rng.choice(SYNONYMS[easy])} please"}]}
