"""A tiny Qwen3.6 MoE with vision, overfitted on a few conversations. It thinks, calls tools, sees and drafts."""

import base64
import io
import json

import PIL.Image
import tokenizers
import torch
import transformers

from tests.support import tiny
from tests.support.cached import FOLDER, by_transformers_5
from tests.support.draft_head import DraftHead

CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": CITY}}
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "yellow": (255, 255, 0)}
SUM, SUM_THOUGHT, SUM_ANSWER = (
    "What is 2+2?",
    "Two and two make four, as everyone knows.",
    "The answer to your question is 4.",
)
ECHOES = ["你好世界", "こんにちは", "🇯🇵🎉"]
STORY = "Once a fox found a boat. " + " ".join(f"On day {n} it sailed past {n * 7} reefs." for n in range(1, 7))


def user(content):
    return {"role": "user", "content": content}


def painted(*colours, side=64):
    """One colour, or four as quadrants."""
    tiles = PIL.Image.new("RGB", (2, 2))
    tiles.putdata([COLOURS[colour] for colour in colours * (4 // len(colours))])
    return tiles.resize((side, side), PIL.Image.Resampling.NEAREST)


def image_part(picture, **saving):
    picture.save(file := io.BytesIO(), **{"format": "PNG"} | saving)
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
    }


def _call(city, days=""):
    days = days and f"<parameter=days>\n{days}\n</parameter>\n"
    return (
        f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{city}\n</parameter>\n{days}</function>\n</tool_call>"
    )


def _scripts():
    """Messages, template options, pictures, and the reply."""
    off, tools = {"enable_thinking": False}, {"tools": [WEATHER]}
    paris, look = [user("Weather in Paris?")], [user([{"type": "image"}, {"type": "text", "text": "Colours?"}])]
    call = {"function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
    answered = [
        *paris,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "sunny"},
    ]
    secret = [user("The code is BLUE_42."), {"role": "assistant", "content": "Noted."}, user("The code?")]
    count = " ".join(map(str, range(1, 31)))
    for question, thought, answer in [
        (SUM, SUM_THOUGHT, SUM_ANSWER),
        ("Three birds, two leave?", "Three less two leaves 1.", "There is 1 bird left on the branch."),
        ("When does the train arrive?", "It leaves at 2 and takes 3 hours.", "The train arrives at 5 in the evening."),
        ("Tell a story.", "A fox.", STORY),
        ("Count to 30.", "I pass 15 on the way.", count),
        ("Alice is 30.", "A name and an age.", '{"name": "Alice", "age": 30}'),
    ]:
        yield [user(question)], {}, [], f"{thought}\n</think>\n\n{answer}"
        if answer != STORY:
            yield [user(question)], off, [], answer
    yield paris, off | tools, [], _call("Paris")
    yield paris, tools, [], "I need the tool.\n</think>\n\n" + _call("Paris")
    yield answered, off | tools, [], "It is sunny in Paris."
    yield (
        [user("Oslo and Rome?")],
        tools,
        [],
        "Both.\n" + _call("Oslo", 3) + "\n" + _call("Rome"),
    )  # never closes its thinking
    yield [user("Say OK_NO_SYSTEM")], off, [], "OK_NO_SYSTEM"
    yield [{"role": "system", "content": "Say OK_SYSTEM_CONTROL"}, user("Hello")], off, [], "OK_SYSTEM_CONTROL"
    yield secret, off, [], "BLUE_42"
    yield from (([user(f"Echo {text}")], off, [], text) for text in ECHOES)
    yield from ((look, off, [painted(colour)], f"The picture is all {colour}.") for colour in ("red", "blue"))
    yield look, off, [painted(*COLOURS, side=1024)], "I see red, green, blue and yellow."


@by_transformers_5
def checkpoint():
    torch.manual_seed(0)
    scripts, folder = list(_scripts()), FOLDER / "talker"
    template = tiny.tokenizer().apply_chat_template
    texts = [
        template(messages, tokenize=False, add_generation_prompt=True, **options) for messages, options, *_ in scripts
    ]
    tokenizer = tiny.tokenizer(_merges(texts + [script[-1] for script in scripts]))
    tokenizer.save_pretrained(folder)
    preprocessing = tiny.PREPROCESSING | {"size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)

    examples = []
    for text, (_, _, pictures, reply) in zip(texts, scripts):
        images = dict(processor(pictures, return_tensors="pt")) if pictures else {}
        marks = "<|image_pad|>" * (len(images["pixel_values"]) // 4 if pictures else 1)
        prompt, reply = tokenizer.encode(text.replace("<|image_pad|>", marks)), tokenizer.encode(reply + "<|im_end|>")
        examples.append((prompt + reply, [-100] * len(prompt) + reply, images))

    text = tiny.QWEN | tiny.EXPERTS | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"vocab_size": len(tokenizer) + 40, "max_position_embeddings": 262_144, "linear_num_value_heads": 4}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=tiny.TOWER | {"depth": 1}, **tiny.MARKS)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    head = _overfit_head(model, _overfit(model, examples))
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.8)
    model.save_pretrained(folder)
    tiny.rewrite(folder, lambda tensors: tensors | head.tensors())
    return str(folder)


def _merges(texts):
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tiny.tokenizer().backend_tokenizer.pre_tokenizer
    learner.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(min_frequency=2, show_progress=False))
    return [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]


def _overfit(model, examples):
    """Until every scripted token is likely enough that the default top-p leaves no other."""
    examples.sort(key=lambda example: len(example[0]))
    batches = []
    for some in (examples[:16], examples[16:]):  # two lengths, to save on padding
        tokens, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(example[n]) for example in some], True, padding)
            for n, padding in enumerate((0, -100))
        )
        seen = [images for *_, images in some if images]
        images = {key: torch.cat([each[key] for each in seen]) for key in (seen[0] if seen else ())}
        batches.append(
            ({"input_ids": tokens, "mm_token_type_ids": (tokens == tiny.IMAGE).int(), **images}, labels[:, 1:])
        )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    for _ in range(600):
        logits = [model(**inputs, use_cache=False).logits[:, :-1][labels >= 0] for inputs, labels in batches]
        wanted = [labels[labels >= 0] for _, labels in batches]
        losses = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(wanted), reduction="none")
        if losses.max() < 0.05:
            return batches
        optimizer.zero_grad()
        (losses.mean() + 0.05 * losses.topk(20).values.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    raise AssertionError(f"the scripts were not learned: the worst loss is {losses.max()}")


def _overfit_head(model, batches):
    """On the finished model's hidden states, and then on its own, as a second guess gets them."""
    head = DraftHead(model.requires_grad_(False).config.text_config)
    states = [model.model(**inputs, use_cache=False).last_hidden_state for inputs, _ in batches]
    optimizer = torch.optim.Adam(head.parameters(), lr=5e-3, betas=(0.9, 0.95))
    for _ in range(60):
        optimizer.zero_grad()
        for (inputs, labels), hidden in zip(batches, states):
            for ahead in (1, 2):
                hidden = head(model.get_input_embeddings()(inputs["input_ids"][:, ahead:]), hidden[:, :-1])
                logits = model.lm_head(hidden[:, :-1]).flatten(0, 1)
                torch.nn.functional.cross_entropy(logits, labels[:, ahead:].flatten()).backward(retain_graph=True)
        optimizer.step()
    return head
