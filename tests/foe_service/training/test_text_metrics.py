"""Comparing texts in any script, and refusing a comparison that would say nothing."""

import pytest

import foe_service
from foe_service.training.text_metrics import _comparison


@pytest.mark.parametrize(
    ("target", "near", "far"),
    [
        ("列车因大雪取消", "列车因大风取消", "飞机准时到达"),
        ("ट्रेन रद्द हो गई", "ट्रेन रद्द हो चुकी", "विमान समय पर आया"),
        ("Το τρένο ακυρώθηκε σήμερα", "ΤΟ ΤΡΈΝΟ ακυρώθηκε χθες", "Η πτήση έφτασε"),  # noqa: RUF001
        ("The trains were cancelled", "the train were late", "A plane came"),
    ],
)
@pytest.mark.parametrize("metric", ["rouge2", "rougeL"])
def test_rouge_reads_any_script(metric, target, near, far):
    compare = _comparison(metric)
    assert 1 == compare(target, target) > compare(near, target) > 0.5 > compare(far, target) == 0


def test_long_answers_are_not_trained_on_equality(tmp_path):
    said = {name: {"text": f"这是{name}写的一段很长很长的回答"} for name in "ab"}
    rows = [{"input": str(number), "outputs": said} for number in range(30)]
    config = {"task": "generate", "reference": "a", "experts": {"a": {}, "b": {}}}
    with pytest.raises(ValueError, match="metric: chrf"):
        foe_service.train(rows, tmp_path, config)
