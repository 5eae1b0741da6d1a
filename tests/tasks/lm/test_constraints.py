"""Look-aheads, mixtures and requirements that change with the prompt, against enumeration."""

import itertools
import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gamrl_ray import LmTask, load_run, train
from gamrl_ray.energy import lookahead
from gamrl_ray.features.automata import matching
from gamrl_ray.features.patterns import literal
from gamrl_ray.models.pretrained.markov import MarkovModel
from gamrl_ray.seeding import CPU
from tests.support.lm_space import LENGTH, ROWS, SPACE, TEXTS, log_prior, shaken, stored_lm
from tests.support.tiny_lm import END_TOKEN, plain_log_probs, tiny_model


@pytest.mark.parametrize("kind", ["contains", "count"])
@pytest.mark.parametrize("has_state", [True, False])
def test_the_lookahead_is_the_markov_models_weight_to_come(kind, has_state, monkeypatch):
    pick, classes = np.random.default_rng(0), np.array([0, 1, 2, 2, 3])
    tokens, moves = pick.dirichlet(np.ones(5)), pick.dirichlet(np.ones(4), 4)
    masses = np.bincount(classes, tokens)
    automaton = matching([literal([2, 4])], 5, kind)
    automaton = automaton.as_requirement() if kind == "contains" else automaton.scaled(0.7)
    monkeypatch.setattr(lookahead, "MOST_EDGES", 10**6 * has_state)
    found = lookahead.lookahead_of(
        automaton, MarkovModel(classes, np.log(tokens), np.log(moves)), 4, CPU
    )

    def weight(prefix):
        own = math.exp(automaton.values(np.array([prefix]))[0])
        if len(prefix) == 4:
            return own
        chances = (moves[classes[prefix[-1]]] / masses)[classes] * tokens if has_state else tokens
        return chances[0] * own + sum(chances[x] * weight([*prefix, x]) for x in range(1, 5))

    for prefix in ([], [2], [1, 3], [1, 1, 2], [2, 4, 1]):
        state = torch.zeros(1, dtype=torch.long)
        for token in prefix:
            state = found.moves[state, found.classes[token]].long()
        ours = found.log_twists(len(prefix), state)[0, found.cells].double().softmax(0)
        ending = math.exp(automaton.values(np.array([prefix], dtype=int))[0])
        exact = torch.tensor([ending, *(weight([*prefix, x]) for x in range(1, 5))]).double()
        assert_close(ours, exact / exact.sum(), atol=1e-6, rtol=1e-4)


def test_a_needed_word_is_worth_more_in_a_text_that_makes_it_rare():
    classes, even = np.arange(4), np.full(4, 0.25)
    markov = MarkovModel(classes, np.log(even), np.log(np.tile(even, (4, 1))))
    automaton = matching([literal([2])], 4, "contains").as_requirement()
    ahead = replace(lookahead.lookahead_of(automaton, markov, 4, CPU), adaptation=1.0)
    word, ratios = int(ahead.cells[2]), torch.ones(3, len(ahead.rates))
    by_cell = torch.zeros(3, 4).index_fill(1, torch.tensor(word), 5.0)
    # The word is 25 times rarer than the Markov model has it, as likely, and 3.24 times likelier.
    probs = torch.tensor([[(1 - x) / 3, (1 - x) / 3, x, (1 - x) / 3] for x in (0.01, 0.25, 0.81)])
    shifts = ahead.adapted(0, by_cell, probs, ratios)[0] - by_cell
    assert_close(shifts[:, word], 1 - 2 * torch.tensor([0.8, 1.0, 1.2]).log())
    assert shifts.count_nonzero() == 3


def test_a_mixture_meets_its_moments_whatever_the_head_does(tiny):
    world = stored_lm(LmTask(tiny, LENGTH, moment=["contains:c=0.9", "word:ab=0.2"]))
    probs = shaken(world.twist(0), 1.0).log_prob(SPACE).exp()
    assert float(probs.sum()) == pytest.approx(1, abs=1e-4)
    assert (probs @ world.target.weighted_values(SPACE)).tolist() == pytest.approx(
        [0.9, 0.2], abs=1e-3
    )


ROW_FIELDS = [
    {"id": 0, "words": ["ab"], "topic": "c"},
    {"id": 1, "words": ["c", "ab"], "topic": "a", "text": "mine"},
    {"id": 2, "words": ["a", "b", "c"], "topic": "b"},
    {"id": 3, "words": ["b"], "topic": "b"},
    {"id": 4, "words": ["a"], "topic": "c"},
]


@pytest.fixture(scope="module")
def rows(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    (folder / "rows.json").write_text(json.dumps(ROW_FIELDS))
    options = {
        "prompts": folder / "rows.json",
        "prompt_template": "{topic} b",
        "require": "word:{words}",
    }
    train(LmTask(tiny, LENGTH, **options), folder / "run", size=512)
    return folder


def has_all(text, words):
    return set(words) <= set(re.findall(r"\w+", text))


def test_each_sample_is_judged_by_its_own_rows_words(rows):
    record = load_run(rows / "run").record
    assert record.metrics["moment_policy:word:{words}"] == 1
    assert record.metrics["moment_ebm_error:word:{words}"] == 0
    assert not [each for each in record.warnings if "break the requirement" in each]


@pytest.mark.parametrize("model", ["target", "policy"])
def test_each_row_is_served_with_its_own_words(rows, gamrl, model, tmp_path):
    flags = "--prompts", rows / "rows.json", "-n", 5, "--format", "jsonl", "--model", model
    status, output, said = gamrl("sample", rows / "run", *flags)
    lines = [json.loads(line) for line in output.splitlines()]
    assert status == 0 and [line["id"] for line in lines] == [
        x for x in (0, 1, 3, 4) for _ in range(5)
    ]
    assert "record 3 has no samples: no text of 3 tokens meets" in said
    assert all(has_all(x["text"], x["words"]) and x["prompt"] == f"{x['topic']} b" for x in lines)
    assert lines[5]["row_text"] == "mine"
    if model == "policy":
        (path := tmp_path / "samples.jsonl").write_text(output)
        scores = list(map(float, gamrl("score", rows / "run", path)[1].split()))
        assert scores == pytest.approx([line["log_prob"] for line in lines], abs=1e-4)


def test_a_new_rows_samples_follow_its_target(tiny, rows, gamrl, tmp_path):
    (path := tmp_path / "new.csv").write_text("topic,words\nc c,c\n")
    output = gamrl("sample", rows / "run", "--prompts", path, "-n", 3000, "--format", "jsonl")[1]
    allowed = torch.tensor([has_all(text, ["c"]) for text in TEXTS])
    exact = log_prior(tiny, [6, 2, 6, 2, 1]).masked_fill(~allowed, -torch.inf).log_softmax(0)
    lines = [json.loads(line) for line in output.splitlines()]
    places = torch.tensor(
        [ROWS.index([x for x in line["tokens"] if x != END_TOKEN]) for line in lines]
    )
    assert (torch.bincount(places, minlength=len(ROWS)) / 3000 - exact.exp()).abs().sum() / 2 < 0.1
    assert (
        torch.tensor([line["log_prob"] for line in lines]) - exact[places]
    ).abs().median() < 0.06


def test_a_field_that_a_row_lacks_is_named(rows, gamrl, tmp_path):
    (path := tmp_path / "new.jsonl").write_text('{"topic": "a", "word": ["b"]}')
    status, _, said = gamrl("sample", rows / "run", "--prompts", path)
    assert status == 2 and "line 1: there is no field 'words'; did you mean word?" in said
    assert "no field 'words'" in gamrl("sample", rows / "run", "--prompt", "a")[2]


@pytest.mark.parametrize(("value", "cause"), [('["a", ""]', "empty text"), ("NaN", "is NaN")])
def test_a_missing_value_is_never_a_word(rows, gamrl, tmp_path, value, cause):
    (path := tmp_path / "new.jsonl").write_text(f'{{"topic": "a", "words": {value}}}')
    status, _, said = gamrl("sample", rows / "run", "--prompts", path)
    assert status == 2 and "line 1: the field 'words'" in said and cause in said


def generated(model, tokenizer, texts, processor, n=6):
    inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    plain = {"do_sample": True, "top_k": 0, "max_new_tokens": LENGTH, "num_return_sequences": n}
    torch.manual_seed(0)
    output = model.generate(
        **inputs,
        **plain,
        logits_processor=processor,
        output_scores=True,
        return_dict_in_generate=True,
    )
    by_token = model.compute_transition_scores(
        output.sequences, output.scores, normalize_logits=True
    )
    for row, scores in zip(
        output.sequences[:, -len(output.scores) :].tolist(), by_token, strict=True
    ):
        own = list(itertools.takewhile(lambda x: x != END_TOKEN, row))
        yield own, float(scores[: len(own) + 1].sum())


@pytest.mark.parametrize("policy", ["twisted", "lora"])
def test_generate_samples_the_policy_for_padded_batches(tiny, policy):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = train(
        LmTask(tiny, LENGTH, "a", moment="contains:c=0.6", policy=policy), size=256, lr=0.03
    )
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny),
        AutoTokenizer.from_pretrained(tiny),
    )
    tokenizer.padding_side, processor = "left", run.logits_processor()
    for texts in (["c ab b", "b"], ["c", "a a"]):
        for number, (tokens, log_prob) in enumerate(generated(model, tokenizer, texts, processor)):
            assert run.given(texts[number // 6]).score([tokens]) == pytest.approx(
                [log_prob], abs=1e-4
            )


def test_an_encoder_decoder_copies_from_its_source(tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    folder = tiny_model(tmp_path / "t5", "t5")
    (path := tmp_path / "sources.txt").write_text("c a\nb ab\nab c\n")
    run = train(LmTask(folder, LENGTH, prompts=path, require="copies:c|ab"), size=256)
    model, own = AutoModelForSeq2SeqLM.from_pretrained(folder).eval(), run.given("b c")
    assert all(has_all(text, ["c"]) for text in own.sample(50, "policy"))
    for row in ([], [6, 0], [5, 2, 6]):
        labels = torch.tensor([[*row, END_TOKEN][:LENGTH]])
        expected = -model(torch.tensor([[1, 2, 6]]), labels=labels).loss.item() * labels.numel()
        assert own.score([row], "prior") == pytest.approx([expected], abs=1e-4)
    texts, tokenizer = ["b c", "a ab b c"], AutoTokenizer.from_pretrained(folder)
    for number, (tokens, log_prob) in enumerate(
        generated(model, tokenizer, texts, run.logits_processor(texts))
    ):
        assert run.given(texts[number // 6]).score([tokens]) == pytest.approx([log_prob], abs=1e-4)


def test_an_export_loads_without_this_package(tiny, rows, gamrl, tmp_path):
    from peft import AutoPeftModelForCausalLM

    train(
        LmTask(tiny, LENGTH, require="word:ab", policy="lora"), tmp_path / "run", size=256, lr=0.02
    )
    expected = torch.tensor(load_run(tmp_path / "run").score(ROWS)).double()
    assert (expected - log_prior(tiny)).abs().max() > 0.5
    assert gamrl("export", tmp_path / "run", tmp_path / "merged", "--merge")[0] == 0
    assert_close(log_prior(tmp_path / "merged"), expected, atol=1e-4, rtol=0)
    assert gamrl("export", tmp_path / "run", tmp_path / "adapter")[0] == 0
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").eval()
    with torch.no_grad():
        assert_close(
            plain_log_probs(adapted, [END_TOKEN], ROWS, LENGTH), expected, atol=1e-4, rtol=0
        )
    assert "not an empty folder" in gamrl("export", tmp_path / "run", tmp_path / "adapter")[2]
    assert "logits_processor()" in gamrl("export", rows / "run", tmp_path / "twist")[2]
