"""The options that the commands for real models share, and what they ask for."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from samebits._hf.prompts import Prompt, default_prompt_ids, encode_prompts

if TYPE_CHECKING:
    from samebits._hf.loading import Source

MAX_TOKENS = 2**16

Model = Annotated[str, Argument(help="A causal language model: a hub name or a folder.")]
Dtype = Annotated[str | None, Option(help="fp32, fp16 or bf16. By default the checkpoint's.")]
Prompts = Annotated[
    Path | None, Option(metavar="FILE", help="A prompt on each line, as text or JSON Lines.")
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
    """The user's prompts or the defaults, checked against the model's positions."""
    from samebits._hf.loading import check_length

    ids = encode_prompts(source, prompts) if prompts else default_prompt_ids(source, default_count)
    length, number = max((len(own), -number) for number, own in enumerate(ids, start=1))
    what = f"prompt {-number}, with {length:,} tokens and {tokens:,} new ones,"
    what += f" behind {padding:,} of padding," if padding else ""
    check_length(source, padding + length + tokens - 1, what, warn)  # the last is never fed
    return ids


def command_line(name: str, model: str, **options: object) -> str:
    """A command to suggest. True is a bare flag, and None or False is left out."""
    words = ["samebits", name, model]
    for option, value in options.items():
        if value is not None and value is not False:
            words += [f"--{option.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
