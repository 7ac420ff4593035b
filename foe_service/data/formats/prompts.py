"""Questions that a row holds in pieces: Alpaca's, ShareGPT's, and any with a system prompt."""

import json
import re
from typing import Any

from experts.core.inputs import is_chat, is_image, parts_of, text_of
from experts.core.parsing.answers import is_same
from foe_service.core.errors import InputError, shorten
from foe_service.data.chats import Row, parsed
from foe_service.data.tables.layout import Named, find, fold

CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ROLES = {"human": "user", "user": "user", "system": "system", "assistant": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"), "assistant")
_ANSWERS = ("answer", "answers", "label", "target", "solution", "gold", "output", "response")


def with_whole_question(row: Row, columns: Named, system_column: str | None) -> Row:
    """Return the row with all that it asks in `input` or `messages`, and none of its answer."""
    named = columns.get("input", ())
    row = _from_alpaca(_from_sharegpt(row), tuple(map(fold, named)))
    _check_no_answer_in(row, named)
    return _with_system(row, system_column)


def _from_sharegpt(row: Row) -> Row:
    keys = ("input", "messages", "conversations", "conversation")
    key = next((key for key in keys if row.get(key) is not None), "")
    if isinstance(turns := row.get(key), str) and CHAT_AS_TEXT.match(turns):
        turns = parsed(turns)
    if not (turns and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        return row
    others = {name: value for name, value in row.items() if name != key}
    return others | {"input" if key == "input" else "messages": list(map(_message, turns))}


def _message(turn: Row) -> Row:
    if "from" not in turn or "role" in turn:
        role = _ROLES.get(str(turn.get("role")).lower())
        return turn | {"role": role} if role else turn
    if (role := _ROLES.get(str(turn["from"]).lower())) is None:
        raise InputError(
            f"a turn is from {shorten(turn['from'])}, which is not human, gpt or system; "
            "write the chat as `messages`, with any tool calls in OpenAI's form"
        )
    if (text := turn.get("value", turn.get("text", turn.get("content")))) is None:
        raise InputError("a turn of its conversation has no `value`")
    weight = {"weight": turn["weight"]} if turn.get("weight") is not None else {}
    return {"role": role, "content": text} | weight


def _from_alpaca(row: Row, named: tuple[str, ...]) -> Row:
    """Put an instruction before its material. Another `--input-column` is taken at its word."""
    own = {fold(key): value for key, value in row.items() if value is not None}
    if named == ("instruction",):
        keys = "input", "original_input", "context"
    elif not named and _is_text(own.get("instruction")) and "messages" not in own:
        keys = "instruction", "input", "context"
    else:
        return row
    if is_chat(own.get("input")) or is_image(own.get("input")):
        raise InputError("its `instruction` needs a text; --input-column input leaves it out")
    pieces = [own[key] for key in keys if key in own]
    texts = [p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in pieces]
    question: Any = "\n\n".join(filter(_is_text, texts))
    history = pairs if isinstance(pairs := parsed(own.get("history")), list) else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError("`history` should be a list of pairs, each a question and its answer")
    if history or _is_text(row.get("system")):
        turns = enumerate([*(text for pair in history for text in pair), question])
        question = [{"role": ("user", "assistant")[k % 2], "content": text} for k, text in turns]
    answer = find("output", row) or find("response", row)
    if row.get("target") is None and answer:
        row = {key: value for key, value in row.items() if key != answer} | {"target": row[answer]}
    return row | {"input": question or None}


def _with_system(row: Row, column: str | None) -> Row:
    """`column` is the one that the user has named, which is empty for none."""
    key = "messages" if row.get("input") is None else "input"
    if (question := row.get(key)) is None or column == "":
        return row
    column = (find(column, row) or column) if column else _system_column(row, is_chat(question))
    if not _is_text(prompt := row.get(column)):
        return row
    if not is_chat(question):
        if not isinstance(question, str | dict) or (text := text_of(question)) is None:
            raise InputError(f"`{column}` needs an input of text; or pass --system-column ''")
        question = [{"role": "user", "content": text}]
    system = {"role": "system", "content": prompt}
    others = {name: value for name, value in row.items() if name != column}
    return others | {key: question if question[0] == system else [system, *question]}


def _system_column(row: Row, is_of_chat: bool) -> str:
    """Find it where its name leaves no doubt. Beside a text, `system` may be the name of one."""
    for key in ("system", "instructions"):
        if _is_text(text := row.get(key)) and is_of_chat:
            return key
        if isinstance(text, str) and (len(text.split()) > 2 or text.endswith((".", "!", "。"))):
            raise InputError(
                f"its `{key}` would not be sent to the experts; pass --system-column {key} if "
                "that is a system prompt, or --system-column '' if it is not"
            )
    return "system_prompt"


def _check_no_answer_in(row: Row, named: tuple[str, ...]) -> None:
    parts, target = parts_of(row.get("input")), row.get("target")
    for name, part in parts.items() if isinstance(target, str | int | float) else ():
        if fold(name) in _ANSWERS and is_same(str(part), str(target)):
            other = next((key for key in parts if key != name), name)
            path = other if len(named) > 1 else f"{(*named, 'input')[0]}.{other}"
            raise InputError(
                f"the `{name}` in its input is its target, which the experts would be shown; "
                f"name only the question, as in --input-column {path}"
            )


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())
