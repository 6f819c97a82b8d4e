"""One answer in the shape of each engine's replies, whole and streamed."""

import math

PROMPT, TOKENS = [1, 2], [5, 7]
TOP = [{5: -0.25, 6: -2.0}, {7: -0.5, 5: -1.5}]
PROMPT_LOGPROB = -3.0  # of its second token
TEXT = {1: "x", 2: " y", 5: " a", 6: " b", 7: "c"}
STEPS = list(zip(TOKENS, TOP, strict=True))
NATIVE = {"prompt_token_ids": PROMPT, "token_ids": TOKENS, "top_logprobs": TOP}

spelt_id = "token_id:{}".format


def entries(name=lambda n: {"id": n, "token": TEXT[n]}, key="logprob", value=float):
    return [
        name(token)
        | {key: value(top[token])}
        | {f"top_{key}s": [name(n) | {key: value(v)} for n, v in reversed(top.items())]}
        for token, top in STEPS
    ]


def text_maps(name, steps=STEPS):
    return {
        "tokens": [name(token) for token, _ in steps],
        "token_logprobs": [top and top[token] for token, top in steps],
        "top_logprobs": [top and {name(n): v for n, v in top.items()} for _, top in steps],
    }


def ranked(top):
    return {n: {"logprob": value, "rank": 1, "decoded_token": TEXT[n]} for n, value in top.items()}


def sglang(start, stop):
    steps = STEPS[start:stop]
    return {
        "output_ids": TOKENS[start:stop],
        "meta_info": {
            "id": "r",
            "prompt_tokens": 2,
            "completion_tokens": stop,
            "input_token_logprobs": [[None, 1, None], [PROMPT_LOGPROB, 2, None]],
            "output_token_logprobs": [[top[token], token, None] for token, top in steps],
            "output_top_logprobs": [[[v, n, None] for n, v in top.items()] for _, top in steps],
            "finish_reason": {"type": "length"} if stop == 2 else None,
        },
    }


def offline(start, stop):
    output = {"index": 0, "token_ids": TOKENS[start:stop]}
    return {
        "request_id": "0",
        "prompt_token_ids": PROMPT,
        "prompt_logprobs": [None, ranked({2: PROMPT_LOGPROB})],
        "outputs": [output | {"logprobs": [ranked(top) for top in TOP[start:stop]]}],
        "finished": stop == 2,
    }


def tgi(token, logprob):
    return {"id": token, "text": TEXT[token], "logprob": logprob, "special": False}


def asked(*replies, **request):
    return [{"request": request or {"prompt": PROMPT}, "response": reply} for reply in replies]


def chunks(*choices):
    last = len(choices) - 1
    pieces = [c | {"finish_reason": "length" if n == last else None} for n, c in enumerate(choices)]
    usage = {"prompt_tokens": 2, "completion_tokens": 2}
    return [
        *({"id": "r", "choices": [c]} for c in pieces),
        {"id": "r", "choices": [], "usage": usage},
    ]


AS_TEXT = entries(lambda n: {"token": TEXT[n], "bytes": list(TEXT[n].encode())})
AS_IDS = entries(lambda n: {"token": spelt_id(n)})
COMPLETION = {"choices": [{"logprobs": text_maps(spelt_id), "prompt_token_ids": PROMPT}]}
ECHO = [(1, None), (2, {2: PROMPT_LOGPROB}), *STEPS]
RESPONSE = {
    "object": "response",
    "error": None,
    "output": [{"type": "reasoning"}, {"type": "message", "content": [{"logprobs": AS_TEXT}]}],
}
TGI_TOP = [[tgi(*pair) for pair in top.items()] for top in TOP]

# Each is a list of lines.
WITH_IDS = {
    "native": [NATIVE],
    "sglang": [sglang(0, 2)],
    "sglang stream": [sglang(0, 1), sglang(0, 2)],
    "sglang stream of increments": [sglang(0, 1), sglang(1, 2)],
    "vllm completion": [COMPLETION],
    "vllm completion stream": chunks(
        {"logprobs": text_maps(spelt_id, STEPS[:1]), "prompt_token_ids": PROMPT},
        {"logprobs": text_maps(spelt_id, STEPS[1:])},
    ),
    "vllm echo": [
        {
            "choices": [
                {
                    "logprobs": text_maps(spelt_id, ECHO),
                    "prompt_logprobs": [None, ranked({2: PROMPT_LOGPROB})],
                    "prompt_token_ids": PROMPT,
                    "token_ids": TOKENS,
                }
            ]
        }
    ],
    "vllm chat": [
        {
            "prompt_token_ids": PROMPT,
            "prompt_logprobs": [None, ranked({2: PROMPT_LOGPROB})],
            "choices": [{"message": {}, "token_ids": TOKENS, "logprobs": {"content": AS_IDS}}],
        }
    ],
    "vllm chat stream": asked(
        *chunks(
            {"delta": {"role": "assistant"}, "logprobs": None},
            *({"delta": {"content": "x"}, "logprobs": {"content": [entry]}} for entry in AS_IDS),
            {"delta": {}},
        )
    ),
    "vllm token api": asked(
        {"choices": [{"logprobs": {"content": entries(lambda n: {"token_id": n})}}]},
        token_ids=PROMPT,
    ),
    "vllm offline": [offline(0, 2)],
    "vllm offline stream": [offline(0, 1), offline(0, 2)],
    "vllm offline stream of increments": [offline(0, 1), offline(1, 2)],
    "vllm completion output": [{"prompt_token_ids": PROMPT} | offline(0, 2)["outputs"][0]],
    "llama.cpp": [{"prompt": PROMPT, "tokens": [], "completion_probabilities": entries()}],
    "llama.cpp after sampling": [
        {"prompt": PROMPT, "completion_probabilities": entries(key="prob", value=math.exp)}
    ],
    "llama.cpp stream": [
        *({"stop": False, "tokens": [e["id"]], "completion_probabilities": [e]} for e in entries()),
        {"stop": True, "tokens": [], "tokens_predicted": 2, "prompt": PROMPT},
    ],
    "llama.cpp chat": asked({"choices": [{"logprobs": {"content": entries()}}]}),
    "tgi": [
        {
            "generated_text": " ac",
            "details": {
                "prefill": [tgi(1, None), tgi(2, PROMPT_LOGPROB)],
                "tokens": [top[0] for top in TGI_TOP],
                "top_tokens": TGI_TOP,
            },
        }
    ],
    "tgi stream": asked(
        {"token": TGI_TOP[0][0], "top_tokens": TGI_TOP[0], "generated_text": None},
        {"token": TGI_TOP[1][0], "top_tokens": TGI_TOP[1], "generated_text": " ac", "details": {}},
    ),
    "batch job": [{"custom_id": "x", "response": {"status_code": 200, "body": COMPLETION}}],
}
WITH_TEXT = {
    "openai completion": [{"choices": [{"logprobs": text_maps(TEXT.get)}]}],
    "openai responses": [RESPONSE],
    "openai responses stream": [
        {"type": "response.created", "response": RESPONSE | {"id": "r", "output": []}},
        *({"type": "response.output_text.delta", "logprobs": [entry]} for entry in AS_TEXT),
        {"type": "response.completed", "response": RESPONSE | {"id": "r"}},
    ],
    "ollama": [{"response": " ac", "done": True, "eval_count": 2, "logprobs": AS_TEXT}],
    "ollama chat stream": [
        *({"message": {}, "done": False, "logprobs": [entry]} for entry in AS_TEXT),
        {"message": {}, "done": True, "eval_count": 3},
    ],
}
