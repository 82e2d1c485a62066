"""/v1/embeddings, /tokenize and /detokenize"""

import asyncio
import base64
from contextlib import aclosing
from typing import Any

import numpy as np
from vllm.pooling_params import PoolingParams

from vllm_graft.api.completions import as_prompts
from vllm_graft.api.protocol import DetokenizeRequest, EmbeddingRequest, TokenizeRequest
from vllm_graft.api.replies import Body
from vllm_graft.api.service import Service


async def embeddings(service: Service, request: EmbeddingRequest) -> Body:
    if not service.config.embedding_mode:
        raise ValueError("this model generates text; it gives no embeddings")
    tokenize = service.tokens.of_prompt
    tokens = await asyncio.to_thread(
        lambda: [service.tokens.checked(tokenize(each), 0) for each in as_prompts(request.input)]
    )
    header, vectors = service.header("embd", "list"), dict[int, Any]()
    outputs: Any = service.outputs(header["id"], [{"prompt_token_ids": each} for each in tokens], PoolingParams())
    async with aclosing(outputs):
        async for number, output in outputs:
            vector = output.outputs.embedding
            if request.encoding_format == "base64":
                vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
            vectors[number] = vector
    data = [{"object": "embedding", "index": number, "embedding": vectors[number]} for number in sorted(vectors)]
    return header | {"data": data, "usage": dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, tokens)))}


async def tokenize(service: Service, request: TokenizeRequest) -> Body:
    if request.prompt is not None:
        special = request.add_special_tokens or "add_special_tokens" not in request.model_fields_set
        tokens = await asyncio.to_thread(service.tokens.of_prompt, request.prompt, special)
    elif request.messages:
        tokens = (await asyncio.to_thread(service.prompts.make, request)).tokens
    else:
        raise ValueError("give a prompt or messages")
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.config.max_model_len}


async def detokenize(service: Service, request: DetokenizeRequest) -> Body:
    tokens = request.tokens and list(service.tokens.checked(request.tokens, 0))
    return {"prompt": await asyncio.to_thread(service.tokenizer.decode, tokens)}
