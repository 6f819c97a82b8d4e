"""Finds which keys a query sees, and where they lie. A dense cache has one page per request."""

from typing import Any

from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu._launch import Launcher, compiled, inlined
from samebits_kernels.cpu._memory import Matrix, Vector

# Keyed by the status that `check_batch` returns.
PROBLEMS = {
    1: "query_start must rise from 0 to the number of queries",
    2: "kv_len must count the request's own queries",
    3: "kv_len is more than the request's row of block_table can hold",
    4: "block_table names a page that the cache does not have",
    5: "a parent must be an earlier query of the same request, or -1",
    6: "max_query_len and max_kv_len must be upper bounds",
}


@inlined
def earliest(prefix: int, query: int, window: int, tree: bool) -> int:
    """Return the first key that `query` or a later one sees. In a tree, any query may be a root."""
    return max(0, prefix + (0 if tree else query) + 1 - window)


@Launcher
def check_batch(
    shared_state: Any,
    table: Matrix,
    starts: Vector,
    lengths: Vector,
    parents: Vector,
    requests: int,
    tokens: int,
    columns: int,
    pages: int,
    page_size: int,
    window: int,
    query_bound: int,
    key_bound: int,
) -> int:
    """Validate a batch. shared_state[2:5] gets the most queries, most keys and total scores."""
    if starts[0] != 0 or starts[requests] != tokens:
        return 1
    for request in range(requests):
        start, keys = starts[request], lengths[request]
        queries = starts[request + 1] - start
        if queries < 0 or start + queries > tokens:
            return 1
        if keys < queries:
            return 2
        if not queries:
            continue
        if keys > columns * page_size:
            return 3
        first = earliest(keys - queries, 0, window, True)
        for column in range(first // page_size, (keys - 1) // page_size + 1):
            if not 0 <= table[request, column] < pages:
                return 4
        for query in range(queries if memory.exists(parents) else 0):
            if not -1 <= parents[start + query] < query:
                return 5
        if queries > query_bound or keys > key_bound:
            return 6
        shared_state[2] = max(shared_state[2], queries)
        shared_state[3] = max(shared_state[3], keys - first)
        shared_state[4] += queries * (keys - first)
    return 0


@inlined
def locate(cache: Any, table: Any, request: int, key: int, page_size: int) -> Any:
    """Return the rest of the page that holds `key`, from that key on, and its length."""
    page = table[request, key // page_size] if memory.exists(table) else request
    return cache[page, key % page_size :], page_size - key % page_size


@compiled
def masked_range(mask: Any, queries: int, keys: int) -> tuple[int, int]:
    """Return the range from the first key that any query sees to just past the last."""
    low, high = keys, 0
    for query in range(queries):
        row = mask[query]
        for key in range(low):
            if row[key]:
                low = key
                break
        for key in range(keys - 1, high - 1, -1):
            if row[key]:
                high = key + 1
                break
    return min(low, high), high


@compiled
def mark_masked(seen: Any, mask: Any, count: int) -> None:
    for j in range(count):
        memory.put(seen, j, 1 if mask[j] else 0)


@compiled
def mark_path(
    seen: Any, low: int, high: int, prefix: int, query: int, parents: Any, window: int
) -> None:
    """Set seen[key − low] to 1 for the last `window` keys on the query's path."""
    end = min(high, prefix + query + 1)
    if memory.exists(parents):
        end = prefix
        while query >= 0 and window > 0:
            memory.put(seen, prefix + query - low, 1)
            query, window = parents[query], window - 1
    for key in range(max(low, end - window), end):
        memory.put(seen, key - low, 1)
