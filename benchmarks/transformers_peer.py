"""transformers as a whole process that sums each sentence's surprisal, in float32."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def _main(name: str, texts: str, size: str) -> None:
    """Prints the bits of each line of `texts`. A batch has `size` lines of like length, so it pads little."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    lines = Path(texts).read_text("utf-8").splitlines()
    rows = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(lines, add_special_tokens=False).input_ids]
    order, bits = sorted(range(len(rows)), key=lambda line: len(rows[line])), {}
    for start in range(0, len(order), int(size)):
        batch = order[start : start + int(size)]
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[line]) for line in batch], True)
        with torch.inference_mode():
            logits = model(tokens, use_cache=False).logits  # padding comes last, so it needs no mask
        for line, of_line, ids in zip(batch, logits, tokens, strict=True):
            length = len(rows[line])
            nats = torch.nn.functional.cross_entropy(of_line[: length - 1], ids[1:length], reduction="sum")
            bits[line] = nats.item() / torch.tensor(2.0).log().item()
    print(json.dumps([bits[line] for line in range(len(rows))]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
