"""Random transformers models with nine tokens, so that every sequence can be listed."""

import torch

# The end token also pads, and starts an empty prompt. The last two are the bytes of "é".
TOKENS = ["a", "b", "Ġ", "<end>", "ab", "Ġab", "c", "Ã", "©"]
END_TOKEN = TOKENS.index("<end>")
SHAPES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "llama": {"intermediate_size": 16, "num_key_value_heads": 1},
    "gemma2": {"intermediate_size": 16, "num_key_value_heads": 1, "final_logit_softcapping": 1.0},
    "bloom": {},
    "mamba": {"state_size": 4},
    "t5": {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 2, "decoder_start_token_id": END_TOKEN},
    "bert": {"intermediate_size": 16},
}


def tiny_model(folder, kind="gpt2", seed=0, chat_template=None, **config):
    import tokenizers
    import transformers

    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("Ġ", "ab")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = dict.fromkeys(("eos_token", "bos_token", "pad_token"), "<end>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2} | SHAPES[kind]
    ids = {f"{name}_id": END_TOKEN for name in special}
    settings = transformers.AutoConfig.for_model(
        kind, vocab_size=len(TOKENS), **{"initializer_range": 0.25} | shape | ids | config
    )
    auto = transformers.AutoModelForCausalLM
    if kind == "t5":
        auto = transformers.AutoModelForSeq2SeqLM
    if "id2label" in config:
        auto = transformers.AutoModelForSequenceClassification
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        auto.from_config(settings).save_pretrained(folder)
    return str(folder)


def plain_log_probs(model, prompt, rows, length, end=END_TOKEN):
    """By the model's own forward pass, with no cache, padding or mask."""
    scores = torch.zeros(len(rows), dtype=torch.float64)
    for size in {len(row) for row in rows}:
        places = [n for n, row in enumerate(rows) if len(row) == size]
        ids = torch.tensor([prompt + rows[n] + [end] * (size < length) for n in places])
        log_probs = model(ids).logits[:, :-1].double().log_softmax(2)
        scores[places] = log_probs.gather(2, ids[:, 1:, None])[:, len(prompt) - 1 :, 0].sum(1)
    return scores
