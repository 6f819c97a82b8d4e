"""samebits locate"""

from typing import Annotated

import typer
from typer import Option

from samebits._base.errors import UsageError, describe, known
from samebits._cli import model_options
from samebits._hf.prompts import read_prompts
from samebits._models.checks import CHECKS

_PROMPTS = 2
_MAX_PROMPTS = 4


def command(
    model: model_options.Model,
    dtype: model_options.Dtype = None,
    check: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(CHECKS)}.")] = "cache",
    prompts: model_options.Prompts = None,
    tokens: model_options.Tokens = 16,
    device: model_options.Device = None,
    trust_remote_code: model_options.TrustRemoteCode = False,
) -> None:
    """Find the first module in which a check leaves plain decoding, and the ops to blame."""
    from samebits._cli.render.terminal import progress, say, warn

    known("check", check, CHECKS)
    own_prompts = read_prompts(prompts) if prompts else None
    if own_prompts and len(own_prompts) > _MAX_PROMPTS:
        warn(f"only the first {_MAX_PROMPTS} of {len(own_prompts):,} prompts are traced")
        del own_prompts[_MAX_PROMPTS:]

    from samebits._cli.render.models import tell_location
    from samebits._hf import loading
    from samebits._models.attribution import locate
    from samebits._records.environment import pick_device

    place, source = pick_device(device), loading.open_model(model, trust_remote_code)
    ids = model_options.prompt_ids(source, own_prompts, _PROMPTS, tokens, warn)
    precision = loading.choose_dtype(source, dtype)
    try:
        with progress() as show:
            show(f"loading {source.name} in {precision}")
            found = locate(loading.load_model(source, precision, place), ids, tokens, check, show)
    except UsageError:
        raise
    except Exception as error:
        say(f"{source.name} failed in {precision}: {describe(error)}", "bold red")
        raise typer.Exit(1) from None
    tell_location(source, precision, check, found)
