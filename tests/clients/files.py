"""A tiny model with a tokenizer, and some text, as files for programs that run in another process."""

import json
import pydoc_data.topics
import re

import tokenizers
import torch
import transformers

WORDS = pydoc_data.topics.topics["specialnames"].split()
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"


def save_model(folder):
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE())
    pieces.pre_tokenizer, pieces.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=512, special_tokens=["<pad>", "<s>", "</s>"], initial_alphabet=alphabet
    )
    pieces.train_from_iterator([" ".join(WORDS)], trainer)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, chat_template=CHAT, **special).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes))
    model.lm_head.weight.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return str(folder)


def save_rows(path, make, count=16):
    """`make` is given three texts of unequal lengths for each row."""
    texts = [
        [" ".join(WORDS[40 * row + 12 * part :][: 4 + (row + part) % 7]) for part in range(3)] for row in range(count)
    ]
    path.write_text("\n".join(json.dumps(make(*each)) for each in texts))
    return str(path)


def fused_calls(stderr):
    """From the launcher's last line, which must also say that no logits were built."""
    (count,) = re.findall(r"crossent_triton: fused calls: (\d+); logits built: 0", stderr)
    return int(count)
