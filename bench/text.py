"""Real text for the scripts that run real models."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoTokenizer


def add_text_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, help="a file with one document a line; default: Python's language reference"
    )


def documents(model: str, path: Path | None, length: int) -> list[Tensor]:
    """The token ids of each document that has at least `length`, by this model's tokenizer."""
    texts = [" ".join(each.split()) for each in topics.values()] if path is None else path.read_text().splitlines()
    ids = AutoTokenizer.from_pretrained(model)(texts, verbose=False).input_ids
    return [torch.tensor(each) for each in ids if len(each) >= length]
