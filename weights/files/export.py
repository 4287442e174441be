"""Writes a model as a Hugging Face folder that transformers loads."""

import json
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from ...models.decoder import Decoder
from ..families.tensor_map import disassemble
from ..families.translation import family_of, write_config
from ..tokenizers.tokenizer import Tokenizer
from .tensor_files import in_parts

SHARD_BYTES = 2 * 10**9  # one shard is in memory beside the model


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_hugging_face(model: Decoder, folder: Path, tokenizer: Tokenizer | None, family: str | None) -> None:
    published = write_config(model.config, family)
    shards: list[list[str]] = []
    total = 0
    for shard in in_parts(disassemble(family_of(published), model), SHARD_BYTES):
        file = folder / f"{len(shards)}"
        save_file(shard, file, metadata={"format": "pt"})
        file.chmod(folder.stat().st_mode & 0o666)  # it is written for its owner alone
        shards.append(list(shard))
        total += sum(each.nbytes for each in shard.values())

    count = len(shards)
    files = [f"model-{index + 1:05d}-of-{count:05d}.safetensors" for index in range(count)]
    for index, file in enumerate(files):
        (folder / f"{index}").rename(folder / (file if count > 1 else "model.safetensors"))
    if count > 1:
        where = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        _write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": where}
        )

    if tokenizer is not None:
        special = {"bos_token": tokenizer.known_bos, "eos_token": next(iter(model.config.eos_tokens), None)}
        names = {
            key: tokenizer.backend.id_to_token(token)
            for key, token in special.items()
            if token is not None and token >= 0
        }
        _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **names})
    # Last, because this file is what makes a folder look like a model.
    _write_json(folder / "config.json", {**published, "torch_dtype": model.unembedding.dtype.name})
