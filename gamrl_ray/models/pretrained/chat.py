"""Putting a prompt into a model's chat template, so that the answer itself comes next."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

# Some templates print today's date. A fixed one keeps the prior the same from day to day.
DATE = datetime(2025, 1, 1)
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
OPENS_THOUGHT, CLOSES_THOUGHT = "<think>", "</think>"
QUESTION = "Question"


def _rendered(tokenizer: Any, turns: list[dict[str, str]], add_generation_prompt: bool) -> str:
    template = TODAY.sub(
        lambda call: json.dumps(DATE.strftime(call[2])), tokenizer.get_chat_template()
    )
    return str(
        tokenizer.apply_chat_template(
            turns,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            enable_thinking=False,
            chat_template=template,
        )
    )


def is_tuned_for_chat(tokenizer: Any, name: str, ends: list[int]) -> bool:
    """A base model may ship its family's template, but it does not stop where a turn ends."""
    words = set(re.split(r"[^a-z]+", Path(name).name.lower()))
    if not tokenizer.chat_template or words & {"instruct", "chat", "it", "base"}:
        return bool(tokenizer.chat_template and words & {"instruct", "chat", "it"})
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Answer"}]
    exchange = _rendered(tokenizer, turns, False).rpartition(QUESTION)[2]
    return bool(set(tokenizer.encode(exchange, add_special_tokens=False)) & set(ends))


def as_users_turn(tokenizer: Any, text: str) -> str:
    """A thinking model's reasoning is closed, or features would steer that and not the answer."""
    prompt = _rendered(tokenizer, [{"role": "user", "content": text}], True)
    opening = prompt.rpartition(text.strip())[2] if text.strip() else prompt
    if OPENS_THOUGHT in opening and CLOSES_THOUGHT not in opening:
        return f"{prompt}\n{CLOSES_THOUGHT}\n\n"
    if CLOSES_THOUGHT in str(tokenizer.chat_template) and CLOSES_THOUGHT not in opening:
        return f"{prompt}{OPENS_THOUGHT}\n\n{CLOSES_THOUGHT}\n\n"
    return prompt


def as_exchange(tokenizer: Any, prompt: str, answer: str) -> str:
    """As a reward model that has a template reads them."""
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return _rendered(tokenizer, turns, False)
