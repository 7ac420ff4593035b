"""What only a GPU can show, on tiny models with random weights."""

import asyncio
import subprocess
import sys

import httpx
import pytest
import torch
import transformers

from experts.core.types import Options, Output
from foe_service.core.errors import InputError
from tests.experts.local.classifiers.test_classifier import (
    MAP,
    TEXT,
    save,
    save_vit,
    start,
    tokenizer,
)
from tests.experts.local.test_language_model import TEXTS, Tiny
from tests.support.servers import PATIENCE_S, Server, eventually

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PRECISIONS = [("float32", 2e-3), ("float16", 0.02), ("bfloat16", 0.1)]

# A device-side assert spoils CUDA for the whole process, so it gets a process of its own.
LOSE_THE_GPU = """
import asyncio, torch
from experts.local.batching import BatchedExpert, Prepared
from experts.local.devices import recover
from experts.core.errors import Failure

def model(inputs):
    return torch.zeros(2, device="cuda")[torch.tensor([9], device="cuda")].tolist()

model.prepare = lambda inputs: [Prepared(item, 1) for item in inputs]
expert = BatchedExpert(model, 8, recover=lambda: recover(torch.device("cuda")))
results = asyncio.run(expert.ask(["a", "b"]))
print(expert.alive, [isinstance(r, Failure) and r.fault == "outage" for r in results])
"""
RUINER = "  ruiner: {kind: python, call: 'ruin:predict'}\n"
RUIN = """
import torch
def predict(inputs):
    return torch.zeros(2, device="cuda")[torch.tensor([9], device="cuda")].tolist()
"""


def save_bert(folder, **sizes):
    config = transformers.BertConfig(**TEXT | sizes)
    save(folder, transformers.BertForSequenceClassification, config, tokenizer())


def probs(folder, settings, inputs):
    return [o.probs for o in asyncio.run(start(folder, f"{MAP}, {settings}").ask(inputs))]


@pytest.mark.parametrize(("precision", "within"), PRECISIONS)
@pytest.mark.parametrize("reads", ["texts", "images"])
def test_a_classifier_agrees_with_the_cpu(tmp_path, reads, precision, within):
    if reads == "texts":
        save_bert(tmp_path)
    inputs = ["good film good", "bad", ""] if reads == "texts" else save_vit(tmp_path)
    on_cpu = probs(tmp_path, "device: cpu", inputs)
    on_gpu = probs(tmp_path, f"device: cuda, precision: {precision}", inputs)
    assert on_gpu == [pytest.approx(each, abs=within) for each in on_cpu]


@pytest.mark.parametrize(("precision", "within"), PRECISIONS)
def test_a_language_model_scores_as_on_the_cpu(tmp_path, precision, within):
    tiny, task = Tiny("chat", tmp_path), "classify\nlabels: [good, bad]"
    on_cpu = tiny.ask(TEXTS, "device: cpu", task)
    on_gpu = tiny.ask(TEXTS, f"device: cuda, precision: {precision}", task)
    assert [o.probs for o in on_gpu] == [pytest.approx(o.probs, abs=within) for o in on_cpu]


@pytest.mark.parametrize("family", ["causal", "seq2seq"])
def test_a_language_model_writes_as_on_the_cpu(tmp_path, family):
    tiny = Tiny(family, tmp_path)
    on_cpu, on_gpu = (
        tiny.ask(TEXTS, f"max_output_tokens: 5, device: {d}") for d in ("cpu", "cuda")
    )
    assert [o.text for o in on_gpu] == [o.text for o in on_cpu]


def test_small_batches_are_replayed_from_graphs(tmp_path):
    save_bert(tmp_path)
    expert = start(tmp_path, f"{MAP}, device: cuda").replicas[0].expert
    assert list(expert.model.classifier.logits.by_shape) == [(1, 16), (8, 16), (32, 16), (128, 16)]


def test_the_gpu_is_chosen_by_default_or_by_index(tmp_path):
    save_bert(tmp_path)
    count = torch.cuda.device_count()
    for device, index in [("auto", 0), (f"'cuda:{count - 1}'", count - 1)]:
        before = torch.cuda.memory_stats(index).get("allocation.all.allocated", 0)
        start(tmp_path, f"{MAP}, device: {device}")
        assert torch.cuda.memory_stats(index)["allocation.all.allocated"] > before
    with pytest.raises(InputError, match=f"the last GPU here is cuda:{count - 1}"):
        start(tmp_path, f"{MAP}, device: 'cuda:{count}'")


def test_a_batch_that_runs_out_of_memory_is_split(tmp_path):
    # The first layer's feed-forward takes 16 MB for each text, and so 512 MB for the batch.
    sizes = {"intermediate_size": 2**15, "max_position_embeddings": 128, "num_hidden_layers": 2}
    save_bert(tmp_path, **sizes, initializer_range=0.2)
    texts = ["good " * i + "bad " * (126 - i) for i in range(32)]
    on_cpu = probs(tmp_path, "device: cpu", texts)
    replica_set = start(tmp_path, f"{MAP}, device: cuda")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**28
    before = torch.cuda.memory_stats()["num_ooms"]
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(allowed / total)
    try:
        outputs = asyncio.run(replica_set.ask(texts))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > before
    assert all(isinstance(output, Output) for output in outputs)
    assert [o.probs for o in outputs] == [pytest.approx(each, abs=1e-3) for each in on_cpu]


def test_a_lost_gpu_ends_the_expert():
    command = [sys.executable, "-c", LOSE_THE_GPU]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "False [True, True]" in ran.stdout, ran.stderr


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_no_temperature_ruins_the_gpu(tmp_path, precision):
    tiny, settings = Tiny("causal", tmp_path), f"max_output_tokens: 5, precision: {precision}"
    for temperature in (1e-39, 1e-4, 2):
        outputs = tiny.ask(TEXTS, settings, options=Options({"temperature": temperature}))
        assert all(isinstance(output, Output) for output in outputs)


def test_a_gpu_that_is_full_is_an_outage_and_passes(tmp_path):
    save_bert(tmp_path, intermediate_size=2**18, max_position_embeddings=128, num_hidden_layers=2)
    expert = start(tmp_path, f"{MAP}, device: cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        (error,) = asyncio.run(expert.ask(["good " * 120]))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (error.fault, error.certain) == ("outage", True)
    assert isinstance(asyncio.run(expert.ask(["good " * 120]))[0], Output)


def test_a_worker_that_has_lost_its_gpu_exits(tmp_path):
    save_bert(tmp_path)
    start(tmp_path, f"{MAP}, device: cuda")
    (tmp_path / "foe.yaml").write_text((tmp_path / "foe.yaml").read_text() + RUINER)
    (tmp_path / "ruin.py").write_text(RUIN)
    with Server("worker", "-c", tmp_path / "foe.yaml") as server:
        eventually(lambda: httpx.get(f"{server.url}/readyz", trust_env=False).is_success)
        for name in ("ruiner", "tiny"):
            httpx.post(
                f"{server.url}/v1/ask", json={"expert": name, "inputs": ["a"]}, trust_env=False
            )
        assert server.process.wait(PATIENCE_S) == 1
