"""Real text that needs no download: the language reference that ships with Python."""

from pydoc_data.topics import topics

import torch


def passages():
    """(title, paragraph) pairs."""
    for text in topics.values():
        title, *paragraphs = (" ".join(part.split()) for part in text.split("\n\n"))
        yield from ((title.rstrip("* "), paragraph) for paragraph in paragraphs if len(paragraph) > 200)


def token_rows(tokenizer, length):
    ids = torch.tensor([i for _, paragraph in passages() for i in tokenizer(paragraph[:1500]).input_ids])
    return ids[: len(ids) // length * length].view(-1, length)
