"""`extract` on invoices with a nested seller and a list of lines."""

import numpy as np
import pytest
from jsonschema import validate

import foe_service
from experts.core.parsing.fields import Fields
from fuser.tasks.nesting import Nesting, common_leaves
from tests.support.itemised import SCHEMA, invoice, record

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = {"task": "extract", "schema": SCHEMA, "experts": {name: {} for name in "abc"}}
    folder = tmp_path_factory.mktemp("nested")
    foe_service.train(list(map(record, range(200))), folder, config)
    return foe_service.load(folder)


@pytest.mark.parametrize("policy", [{"all": True}, {"max_cost": 2}])
def test_the_measured_quality_is_that_of_the_answers(model, policy):
    rows, fields = list(map(record, range(200, 400))), Fields(SCHEMA)
    answers = [said.output for said in model.predict_records(rows, **policy)]
    for answer in answers:
        validate(answer, SCHEMA)
    right = [fields.likeness(a, row["target"]) for a, row in zip(answers, rows, strict=True)]
    assert model.evaluate(rows, **policy).policy.quality == pytest.approx(np.mean(right))


def test_a_list_that_no_expert_got_right_is_put_together(model):
    said = {name: {"fields": invoice(7, lines=9)} for name in "abc"}  # longer than any in training
    for place, output in enumerate(said.values()):
        output["fields"]["lines"][place]["amount"] = -1
    (fused,) = model.predict_records([{"outputs": said}], all=True)
    assert fused.output == invoice(7, lines=9)
    evaluation = model.evaluate(list(map(record, range(400, 700))), all=True)
    assert evaluation.policy.quality > evaluation.baseline_score.quality + 0.1


def test_an_object_that_is_split_joins_into_itself():
    fields = Fields(SCHEMA)
    nesting = Nesting(fields, common_leaves(fields, map(invoice, range(3))))
    for number in range(200):
        whole = invoice(number, lines=number % 9)
        assert nesting.join(nesting.split(whole)) == whole
