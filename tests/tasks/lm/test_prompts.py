"""The prior is the one that the user meant, and figures cover the prompts."""

import gzip
import itertools
import json

import pytest

from gamrl_ray import LmTask, load_run
from tests.support.lm_space import LENGTH
from tests.support.tiny_lm import TOKENS, tiny_model

TURN = "c{{ messages[0].content }}<end>"


def prompt_of(model, text, **options):
    task = LmTask(model, LENGTH, text, require="word:ab", **options)
    (row,) = task.tokenizer.prompts([text], task.uses_chat, LENGTH).rows()
    return "".join(TOKENS[token] for token in row)


def test_a_template_with_the_date_gives_one_prompt_on_every_day(tmp_path):
    dated = "{{ 'a' if strftime_now('%Y-%m-%d') == '2025-01-01' else 'b' }}" + TURN
    assert prompt_of(tiny_model(tmp_path, chat_template=dated), "c") == "acc<end>"


def test_a_base_model_is_not_put_into_its_familys_template(tmp_path):
    # It does not stop where a turn ends, which is at "b".
    model = tiny_model(tmp_path / "m", chat_template="c{{ messages[0].content }}b")
    assert (prompt_of(model, "a"), prompt_of(model, "a", chat=True)) == ("a", "cab")
    assert "base model" in LmTask(model, LENGTH, "a", require="word:ab").cautions()[0]
    assert prompt_of(tiny_model(tmp_path / "m-Base", chat_template=TURN), "a") == "a"


@pytest.mark.parametrize(
    "opening",
    [
        "<think>",
        "{% if enable_thinking is false %}<think></think>{% endif %}",
        "{# its history drops what comes before </think> #}",
    ],
)
def test_a_thinking_model_is_steered_after_its_reasoning(tmp_path, opening):
    from transformers import AutoTokenizer

    from gamrl_ray.models.pretrained.chat import as_users_turn

    tokenizer = AutoTokenizer.from_pretrained(tiny_model(tmp_path, chat_template=TURN + opening))
    turn = as_users_turn(tokenizer, "ab")
    assert turn.rstrip().endswith("</think>") and turn.count("<think>") == 1


def test_a_last_space_is_left_to_the_next_word(tiny):
    assert prompt_of(tiny, "ab ") == prompt_of(tiny, "ab") == "ab"


def test_sentencepieces_first_space_is_no_part_of_a_text(tmp_path):
    import tokenizers
    import transformers

    from gamrl_ray import Batch

    model = tiny_model(tmp_path)
    pieces = ["▁a", "b", "▁", "<end>", "a", "▁b", "c", "▁c", "d"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>"
    ).save_pretrained(model)
    batch = Batch.of([[0, 1], [4, 1], [5, 0], [2, 0]])
    for prompt, expected in {"": [1, 1, 0, 0], "c": [0, 1, 0, 0]}.items():
        feature = LmTask(model, LENGTH, prompt, require="starts:a").parsed(["starts:a"])["starts:a"]
        assert feature.measure(batch).tolist() == expected
        assert feature.automaton().values(batch.tokens.numpy()).tolist() == expected


PROMPTS = ["a\nb", "c, c", "ab"]
ROWS = [json.dumps({"id": n, "prompt": {"text": text}}) for n, text in enumerate(PROMPTS)]


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("prompts.jsonl.gz", gzip.compress("\n".join(ROWS).encode()), "prompt.text"),
        ("prompts.json", f"[{', '.join(ROWS)}]".encode(), "prompt.text"),
        ("prompts.csv", b'id,text\n0,"a\nb"\n1,"c, c"\n2,ab\n', "text"),
    ],
    ids=["jsonl.gz", "json", "csv"],
)
def test_prompts_and_examples_come_from_any_file(tiny, tmp_path, name, content, column):
    (path := tmp_path / name).write_bytes(content)
    task = LmTask(tiny, LENGTH, prompts=path, feature="contains:c", examples=path, column=column)
    assert sorted(x.text for x in itertools.chain(*task.split_prompts)) == sorted(PROMPTS)
    assert task.example_moments == pytest.approx({"contains:c": 1 / 3})


def never(text):
    return False


def test_a_moment_that_is_missed_over_many_prompts_is_reported(tiny, tmp_path, gamrl):
    prompts = ["".join(each) for each in itertools.product("abc", repeat=3)]
    (path := tmp_path / "prompts.txt").write_text("\n".join(prompts))
    flags = f"--length=3 --size=512 --moment={__name__}:never=0.5 --moment=contains:c=0.5".split()
    _, output, said = gamrl("train", "lm", tiny, "--prompts", path, *flags, "--out", tmp_path / "x")
    metrics, run = json.loads(output), load_run(tmp_path / "x")
    assert f"the GAM has a mean of 0 for {__name__}:never, off its target of 0.5" in said
    assert (metrics["prompts"], metrics["prompts_assessed"]) == (8, 4)
    assert metrics["kl_worst"] > metrics["kl"] and metrics["moment_prior_error:contains:c"] > 0
    worst = run.record.exhibits[-1]["rows"][0]
    assert f"The worst is {worst[0]!r}" in said and worst[1] == metrics["kl_worst"]

    (tmp_path / "x/private.safetensors").unlink()
    assert "give --prompt" in gamrl("sample", tmp_path / "x")[2]
    assert gamrl("sample", tmp_path / "x", "--prompt=a", "-n", 3)[1].count("\n") == 3
