"""Tiny sentence encoders, and datasets in which only the sentence tells the tasks apart."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.policies.language.cache import EmbeddingCache
from lerobot_like.policies.language.encoder_files import find_encoder

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] move go head slide to the left right up down side wall please"
DIRECTIONS = {"move left": (-1, 0), "move right": (1, 0), "move up": (0, 1), "move down": (0, -1)}


def write_encoder(folder, seed=0):
    """Write a one-layer BERT with random weights and mean pooling, laid out as all-MiniLM-L6-v2 is."""
    from transformers import BertConfig, BertModel

    words = WORDS.split()
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=32, **sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "1_Pooling").mkdir()
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    for name, content in {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"},
        "sentence_bert_config.json": {"max_seq_length": 32},
        "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_cached_encoder(folder, sentences=DIRECTIONS, dim=64):
    """Write an encoder that cannot be loaded, and put random embeddings in its cache. It costs no slow import."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"sentences": list(sentences), "dim": dim}))
    save_file({}, folder / "model.safetensors")
    generator = np.random.default_rng(0)
    cache = EmbeddingCache(find_encoder(str(folder)).digest)
    with cache.locked():
        cache.write({text: 1 + 0.1 * generator.normal(size=dim) for text in ("pick up the cube", *sentences)})
    return folder


def write_tasks(root, episodes, state_dim=3, action_dim=2, camera=None):
    """`episodes` has each frame's sentence. The action is that sentence's direction, whatever the random state."""
    generator = np.random.default_rng(0)
    writer = DatasetWriter(root, 10, None, {})
    for sentences in episodes:
        builder = EpisodeBuilder(sentences, 10, use_videos=False)
        for sentence in sentences:
            row = {
                "observation.state": generator.normal(size=state_dim).astype(np.float32),
                "action": np.resize(np.float32(DIRECTIONS.get(sentence, (0, 0))), action_dim),
            }
            if camera:
                row[f"observation.images.{camera}"] = generator.integers(256, size=(16, 24, 3), dtype=np.uint8)
            builder.add(row)
        writer.add(builder.finish())
    writer.finish()
    return root
