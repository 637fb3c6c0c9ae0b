"""Small text encoders of the real classes, with tokenizers that read letter by letter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTokenizer, T5Tokenizer

WIDTH = 32
_LONGEST = 77


def clip(kind: Any, captions: Sequence[str], layers: int = 1) -> tuple[Any, Any]:
    """An encoder and its tokenizer. With no vocabulary, CLIPTokenizer maps all text to one id."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{x}</w>" for x in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        model_max_length=_length(captions),
    )
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        projection_dim=WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=tokenizer.model_max_length,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return kind(config), tokenizer


def t5(kind: Any, captions: Sequence[str]) -> tuple[Any, Any]:
    """An encoder and its tokenizer, which knows Latin-1 and the letters of the captions."""
    letters = sorted({*map(chr, range(33, 256)), *"".join(captions)} - {"▁"})
    tokens = ["<pad>", "</s>", "<unk>", "▁", *letters]
    tokenizer = T5Tokenizer(
        vocab=[(token, -1.0) for token in tokens], extra_ids=0, model_max_length=_length(captions)
    )
    config = kind.config_class(
        vocab_size=len(tokenizer),
        d_model=WIDTH,
        d_kv=WIDTH // 4,
        d_ff=2 * WIDTH,
        num_layers=1,
        num_heads=4,
    )
    return kind(config), tokenizer


def _length(captions: Sequence[str]) -> int:
    return min(max(len(caption.encode()) for caption in captions) + 2, _LONGEST)
