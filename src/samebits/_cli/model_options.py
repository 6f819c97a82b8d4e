"""The options that `model`, `locate`, `calibrate` and `diagnose` share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from samebits._hf.prompts import Prompt, default_prompt_ids, encode_prompts

if TYPE_CHECKING:
    from samebits._hf.loading import Source

MAX_TOKENS = 2**16
PROMPTS = 6  # of the defaults, that `model` and `locate` run

Model = Annotated[
    str, Argument(help="A causal language model: a hub name, a folder or a GGUF file.")
]
Dtype = Annotated[str | None, Option(help="fp32, fp16 or bf16. By default the checkpoint's.")]
Prompts = Annotated[
    Path | None, Option(metavar="FILE", help="A prompt on each line, as text or JSON.")
]
Tokens = Annotated[int, Option(metavar="N", min=1, max=MAX_TOKENS, help="New tokens a prompt.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
]


def prompt_ids(
    source: "Source",
    prompts: list[Prompt] | None,
    default_count: int,
    tokens: int,
    warn: Callable[[str], None],
    padding: int = 0,
) -> list[list[int]]:
    """Tokenise the user's prompts or the defaults, and check that they fit the model."""
    from samebits._hf.loading import check_length

    ids = encode_prompts(source, prompts) if prompts else default_prompt_ids(source, default_count)
    length, number = max((len(prompt), -number) for number, prompt in enumerate(ids, start=1))
    what = f"prompt {-number}, with {length:,} tokens and {tokens:,} new ones,"
    what += f" behind {padding:,} of padding," if padding else ""
    check_length(source, padding + length + tokens - 1, what, warn)  # the last is never fed
    return ids
