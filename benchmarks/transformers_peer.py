"""Times Transformers on a model's shape: its forward pass alone, with random weights and no server or sampling."""

import copy
import tempfile

import torch
import transformers

from benchmarks.timing import DEVICE, wall_ms
from tests.support import shapes


@torch.inference_mode()
def measure(shape):
    with tempfile.TemporaryDirectory() as folder, DEVICE:
        config = transformers.AutoConfig.from_pretrained(shapes.write_config(shape, folder)).get_text_config()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def run(count, cache=None, sequences=1):
        tokens = torch.randint(config.vocab_size, (sequences, count), device=DEVICE)
        return model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).past_key_values

    found, cache = {"prefill 8,192, tok/s": 8192e3 / wall_ms(lambda: run(8192), 2)}, run(4096)
    (batch := copy.deepcopy(cache)).reorder_cache(torch.zeros(16, dtype=torch.int64, device=DEVICE))
    found["16 streams at 4,096, tok/s"] = 16e3 / wall_ms(lambda: run(1, batch, 16), 5)
    batch = None
    found["decode at 4,096, tok/s"] = 1e3 / wall_ms(lambda: run(1, cache), 5)
    while (lacking := 32_768 - cache.get_seq_length()) > 0:
        run(min(lacking, 8192), cache)
    found["256 on 32,768 cached, ms"] = wall_ms(lambda: run(256, cache), 3)
    return {name: round(figure, 1) for name, figure in found.items()}
