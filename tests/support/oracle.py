"""What Transformers computes."""

import functools
import itertools

import torch
import transformers
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.cached import by_transformers_5
from tests.support.draft_head import DraftHead


@functools.lru_cache(2)
def load(folder, dtype="float32"):
    cls = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return cls.from_pretrained(folder, dtype=getattr(torch, dtype), attn_implementation="eager").eval()


@torch.no_grad()
def _logprobs(folder, tokens, images=None, dtype="float32"):
    ids = torch.tensor([tokens])
    extra = {**images, "mm_token_type_ids": (ids == tiny.IMAGE).int()} if images else {}
    return load(folder, dtype)(ids, use_cache=False, **extra).logits[0].float().log_softmax(-1)


@by_transformers_5
def greedy(folder, prompt, count, pictures=()):
    """The next `count` tokens, their logprobs, and the logprobs of the prompt's. `pictures` go to `tiny.picture`."""
    images, tokens = None, list(prompt)
    if pictures:
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        images = processor([tiny.picture(*picture) for picture in pictures], return_tensors="pt")
        sizes = iter((images["image_grid_thw"].prod(1) // 4).tolist())
        tokens = [each for token in prompt for each in [token] * (next(sizes) if token == tiny.IMAGE else 1)]
    for _ in range(count):
        logprobs = _logprobs(folder, tokens, images)
        logprobs[-1, tiny.IMAGE] -= 100 * bool(pictures)  # Transformers would take it for part of an image
        tokens.append(int(logprobs[-1].argmax()))
    own = logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()
    return tokens[-count:], own[-count:], own[:-count]


@by_transformers_5
def prompt_logprobs(folder, prompt, dtype):
    return _logprobs(folder, prompt, dtype=dtype)[:-1].gather(1, torch.tensor(prompt[1:])[:, None])[:, 0].tolist()


@by_transformers_5
def chances(folder, prompt, allowed, count, temperature):
    """Of each run of `count` allowed tokens."""
    found = {}
    for tokens in itertools.product(allowed, repeat=count):
        rows = _logprobs(folder, [*prompt, *tokens[:-1]])[-count:, allowed].div(temperature).softmax(-1)
        found[tokens] = rows[range(count), list(map(allowed.index, tokens))].prod().item()
    return found


@by_transformers_5
@torch.no_grad()
def guesses(folder, tokens, count):
    """The draft head's. Its entry for the first token, which nothing precedes, is zero."""
    model, stored = load(folder), load_file(f"{folder}/model.safetensors")
    head, tokens = DraftHead(model.config.text_config), list(tokens)
    for name, tensor in head.tensors().items():
        tensor.copy_(stored[name])
    hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    for _ in range(count):
        inputs = model.get_input_embeddings()(torch.tensor([tokens[1:]])), hidden
        last = head(*(torch.nn.functional.pad(each, (0, 0, 1, 0)) for each in inputs))[:, -1:]
        hidden = torch.cat([hidden, last], 1)
        tokens.append(int(model.lm_head(last).argmax()))
    return tokens[-count:]


@by_transformers_5
@torch.no_grad()
def embedding(folder, prompt):
    last = load(folder)(torch.tensor([prompt])).last_hidden_state[0, -1]
    return (last / last.norm()).tolist()
