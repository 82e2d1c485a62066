"""Decodes with trained weights: SmolLM2 beside Transformers' `generate`, and what drafts really gain."""

import inspect
import json
import statistics
import textwrap
import time
from unittest import mock

import torch
import transformers
from vllm import LLM

from benchmarks.timing import DEVICE, arguments, save
from tests.support import talker
from tests.support.engine import SMOLLM, generate

TASKS = {
    "prose": "Tell me about the history of sailing.",
    "copy and edit": "Repeat this code, with the function renamed to strip_margin.\n\n```python\n"
    + inspect.getsource(textwrap.indent).replace(textwrap.indent.__doc__, "Adds a prefix to lines.")
    + "```",
}


def side_by_side(decoders, most):
    """Tokens a second after the first, as medians of three rounds in which the decoders take turns."""
    rates, answers = {name: [] for name in decoders}, set()
    for _ in range(3):
        for name, decode in decoders.items():
            start, _, first = time.perf_counter(), decode(1), time.perf_counter()
            tokens = decode(most)
            rates[name].append((len(tokens) - 1) / (time.perf_counter() - first - (first - start)))
            answers.add(tuple(tokens))
    found = {f"{name}, tok/s": round(statistics.median(each), 1) for name, each in rates.items()}
    return found | {"tokens": len(tokens), "same tokens": len(answers) == 1}


def measure(llm, text, most, peer=None):
    tokenizer, scheduler = llm.get_tokenizer(), llm.llm_engine.scheduler
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template([talker.user(text)], tokenize=False, add_generation_prompt=True)
    )

    def ours(count):
        return generate(llm, [prompt], max_tokens=count, ignore_eos=False)[0].outputs[0].token_ids

    def theirs(count):
        ids = torch.tensor([prompt], device=DEVICE)
        return peer.generate(ids, do_sample=False, max_new_tokens=count)[0, len(prompt) :].tolist()

    scheduler.drafted = scheduler.accepted = 0
    ours(most)
    found = {"drafts": scheduler.drafted, "accepted": scheduler.accepted}
    decoders = {"ours": ours, "ours without drafts": mock.patch.object(scheduler, "most_drafts", 0)(ours)}
    return found | side_by_side(decoders | ({"Transformers": theirs} if peer else {}), most)


def main():
    parser = arguments(__doc__, "drafts-cpu.json")
    output, results = parser.parse_args().output, {"threads": torch.get_num_threads()}
    for dtype in ("float32", "bfloat16"):
        llm = LLM(SMOLLM, dtype=dtype, max_model_len=2048)
        peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=getattr(torch, dtype)).to(DEVICE)
        results |= {f"SmolLM2, {dtype}, {name}": measure(llm, text, 100, peer) for name, text in TASKS.items()}
    results["the overfitted tiny model's head"] = measure(
        LLM(talker.checkpoint(), max_model_len=2048), "Tell a story.", 200
    )
    print(json.dumps(results, indent=1))
    save(output, results)


if __name__ == "__main__":
    main()
