"""The paths by which a model can compute the same logits: cached, chunked, batched or drafted.

Each is fed the same tokens, so two paths can be compared at every position.

A path is `path(model, texts, watch=None)`. It yields one `Row` for each token of each text, a
text's rows in order, and holds only a few at a time. It raises `Unsupported` where the model
cannot take it. All but `batch` also take `batching`, which puts each text in a padded batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from torch import Tensor

from samebits._core.drafts import ancestors, draft_tree, visibility
from samebits._core.errors import Unsupported
from samebits._hf.session import (
    ALONE,
    Batching,
    Mask,
    Session,
    Watch,
    additive_masks,
    attention_windows,
    padding_mask,
)

BATCH = 4
CHUNK = 11
DRAFTS = 4
TREE_NODES = 8
_ROWS_AT_ONCE = 256  # of logits, in a pass without a cache


@dataclass(frozen=True)
class Text:
    prompt: Sequence[int]
    tokens: Sequence[int]  # what followed the prompt

    @property
    def fed(self) -> list[int]:
        """Return the ids that the model reads. The last token is only predicted."""
        return [*self.prompt, *self.tokens[:-1]]


class Row(NamedTuple):
    text: int
    step: int  # these logits predict tokens[step]
    logits: Tensor  # [V]
    shared: bool = False  # plain decoding makes the same call, so equal bits prove nothing
    draft: Tensor | None = None  # the logits from which this token was drafted


Path = Callable[..., Iterator[Row]]


def greedy(model: Any, prompt: Sequence[int], count: int) -> Iterator[tuple[int, Tensor]]:
    """Decode greedily with a cache, past end-of-text, and yield each token with its logits."""
    session, ids = Session(model), list(prompt)
    for _ in range(count):
        logits = session.feed([ids], [], 1)[0, 0]
        ids = [int(logits.argmax())]
        yield ids[0], logits


def decode(
    model: Any, texts: Sequence[Text], watch: Watch | None = None, batching: Batching = ALONE
) -> Iterator[Row]:
    """Feed the prompt in one call and then a token a call, as `greedy` does."""
    for number, text in enumerate(texts):
        ends = range(len(text.prompt), len(text.fed) + 1)
        yield from _in_pieces(Session(model, watch, batching), number, text, ends)


def no_cache(
    model: Any, texts: Sequence[Text], watch: Watch | None = None, batching: Batching = ALONE
) -> Iterator[Row]:
    """Feed the whole text in one pass. A long text takes one for each 256 rows, to bound memory."""
    for number, text in enumerate(texts):
        for first in range(0, len(text.tokens), _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, len(text.tokens) - first)
            ids = text.fed[: len(text.prompt) + first + count - 1]
            places = [(number, at) for at in range(len(ids))]
            rows = Session(model, watch, batching).feed([ids], [places], count, cached=False)[0]
            yield from (Row(number, first + at, row) for at, row in enumerate(rows))


def chunk(
    model: Any,
    texts: Sequence[Text],
    watch: Watch | None = None,
    batching: Batching = ALONE,
    size: int | None = None,
) -> Iterator[Row]:
    """Feed the whole text in chunks: by default of 11 tokens, or more if it is long."""
    for number, text in enumerate(texts):
        step = size or max(CHUNK, min(len(text.fed) // 12 + 1, _ROWS_AT_ONCE))
        ends = [*range(step, len(text.fed), step), len(text.fed)]
        yield from _in_pieces(Session(model, watch, batching), number, text, ends)


def batch(model: Any, texts: Sequence[Text], watch: Watch | None = None) -> Iterator[Row]:
    """Decode in left-padded batches of four. A text left alone gets a longer neighbour."""
    for first in range(0, len(texts), BATCH):
        group = list(texts[first : first + BATCH])
        real = len(group)
        if real == 1:
            group.append(_neighbour(group[0]))
        session = Session(model, watch)
        width = max(len(text.prompt) for text in group)
        padding = [width - len(text.prompt) for text in group]
        feds = [text.fed for text in group]
        for step in range(max(len(text.tokens) for text in group)):
            slots = range(width + step - 1 if step else 0, width + step)
            ids, places, positions = [], [], []
            for member, (fed, pad) in enumerate(zip(feds, padding, strict=True)):
                # Padding, and a text that has ended, repeat the nearest token.
                nearest = [min(max(slot - pad, 0), len(fed) - 1) for slot in slots]
                positions.append(nearest)
                ids.append([fed[at] for at in nearest])
                places.append(
                    [
                        (first + member, at) if at == slot - pad and member < real else None
                        for slot, at in zip(slots, nearest, strict=True)
                    ]
                )
            mask = padding_mask(model, padding, slots)
            rows = session.feed(ids, places, 1, positions=positions, mask=mask)
            for member, text in enumerate(group[:real]):
                if step < len(text.tokens):
                    yield Row(first + member, step, rows[member, 0])


def chain(
    model: Any, texts: Sequence[Text], watch: Watch | None = None, batching: Batching = ALONE
) -> Iterator[Row]:
    """Verify four drafts at once. In every other call two are wrong, and are rolled back."""
    parents = range(-1, DRAFTS)
    for number, text in enumerate(texts):
        session = Session(model, watch, batching, editable=True)
        yield from _verified(session, number, text, parents, (DRAFTS - 2, DRAFTS), None)


def tree(
    model: Any, texts: Sequence[Text], watch: Watch | None = None, batching: Batching = ALONE
) -> Iterator[Row]:
    """Verify a tree of drafts under a 4D mask. The text runs down one branch, which is kept."""
    parents = draft_tree(TREE_NODES)
    for number, text in enumerate(texts):
        session = Session(model, watch, batching, editable=True)
        masks = _tree_masks(session, batching.padding + len(text.fed) + TREE_NODES)
        last = TREE_NODES - 1
        yield from _verified(session, number, text, parents, (last, last - 1, last), masks)


PATHS: dict[str, Path] = {
    "decode": decode,
    "cache": no_cache,
    "chunk": chunk,
    "batch": batch,
    "chain": chain,
    "tree": tree,
}


def _in_pieces(session: Session, number: int, text: Text, ends: Sequence[int]) -> Iterator[Row]:
    """Feed the text through the cache, in calls that stop at each of `ends`."""
    fed, start, prompt = text.fed, 0, len(text.prompt)
    for end in ends:
        wanted = range(max(start, prompt - 1), end)
        places = [(number, at) for at in range(start, end)]
        rows = session.feed([fed[start:end]], [places], max(1, len(wanted)))[0]
        shared = session.batching == ALONE and (start, end) == (0, prompt)
        for at, row in zip(wanted, rows, strict=False):
            yield Row(number, at - prompt + 1, row, shared)
        start = end


def _neighbour(text: Text) -> Text:
    """Make up a text that is as long in all, but whose prompt is up to three tokens longer."""
    extra = min(3, len(text.tokens) - 1)
    fed = text.fed[::-1]
    return Text(fed[: len(text.prompt) + extra], text.tokens[extra:])


_Masks = Callable[[Sequence[int], int], Mask]


def _verified(
    session: Session,
    number: int,
    text: Text,
    all_parents: Sequence[int],
    leaves: Sequence[int],
    masks: _Masks | None,
) -> Iterator[Row]:
    """Verify trees of drafts, in which node i has the parent `all_parents[i]`.

    In each call, the text's own tokens run from the root to the next of `leaves`. The other nodes
    get wrong tokens, and are dropped from the cache afterwards.
    """
    fed, done = text.fed, len(text.prompt)
    yield from _in_pieces(session, number, text, [done])
    vocabulary = session.model.config.get_text_config(decoder=True).vocab_size
    all_depths = [len(ancestors(all_parents, node)) for node in range(len(all_parents))]
    for leaf in cycle(leaves):
        if done == len(fed):
            return
        depths = [depth for depth in all_depths if done + depth < len(fed)]
        nodes = range(len(depths))
        right = [node for node in (*ancestors(all_parents, leaf), leaf) if node in nodes]
        positions = [done + depth for depth in depths]
        ids = [(fed[positions[node]] + node * (node not in right)) % vocabulary for node in nodes]
        places = [(number, positions[node]) if node in right else None for node in nodes]
        mask = masks(all_parents[: len(ids)], done + len(ids)) if masks else None
        rows = session.feed([ids], [places], len(ids), positions=[positions], mask=mask)[0]
        session.retain([*range(done), *(done + node for node in right)])
        for node in right:
            yield Row(number, positions[node] - len(text.prompt) + 1, rows[node])
        done += len(right)


def _tree_masks(session: Session, longest: int) -> _Masks:
    """Make tree masks that apply the model's windows, since transformers adds none to a 4D mask."""
    model = session.model
    config = model.config.get_text_config(decoder=True)
    if "position_ids" not in session.accepted or getattr(config, "alibi", False):
        raise Unsupported("the model takes positions from cache slots, which a tree reorders")
    for key in ("attention_chunk_size", "window_size"):
        if longest > (getattr(config, key, None) or longest):
            raise Unsupported(f"a 4D mask cannot express the model's {key}")
    windows = {size if size and size < longest else None for size in attention_windows(model)}

    def masks(parents: Sequence[int], keys: int) -> Mask:
        visible = {w: visibility(len(parents), keys, parents, w, model.device) for w in windows}
        return additive_masks(model, visible)

    return masks
