"""An input of another kind than those of training is refused before anyone is asked."""

import pytest

from foe_service.core.errors import InputError
from foe_service.core.inputs import check_input, check_kind, common_kind, made_up

CHAT, IMAGE, PAIR = [{"role": "user", "content": "Hi"}], {"image": "a.png"}, {"a": "x", "b": "y"}


@pytest.mark.parametrize(
    ("trained", "taken", "refused"),
    [
        (["text", CHAT], ["", CHAT, PAIR], [IMAGE, [1]]),
        ([[1, 2], [3, 4]], [[0, 0]], ["text", [1], IMAGE, CHAT]),
        ([[1, 2], [3]], [[1, 2, 3]], ["text"]),
        ([IMAGE], [IMAGE, CHAT], ["text", [1]]),
        (["text", IMAGE], [[1]], []),
        ([[1], None], ["text"], []),
    ],
)
def test_only_the_kind_of_training_is_taken(trained, taken, refused):
    kind = common_kind(trained)
    for item in [*taken, check_input(made_up(kind, "text"))]:
        check_kind(item, kind)
    for item in refused:
        with pytest.raises(InputError, match="as in training"):
            check_kind(item, kind)
