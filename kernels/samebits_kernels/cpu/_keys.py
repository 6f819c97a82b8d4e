"""Which keys a query sees, and where they lie. A dense cache is one page for each request."""

from typing import Any

from samebits_kernels.cpu._launch import Launcher, Matrix, Vector, compiled, inlined
from samebits_kernels.cpu._memory import exists, put

# By the status that `check_batch` returns.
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
    """The first key that `query` or a later one can see. In a tree, a later one may be a root."""
    return max(0, prefix + (0 if tree else query) + 1 - window)


@Launcher
def check_batch(
    board: Any,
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
    """Leaves the most queries, the most keys and the number of scores in board[2:5]."""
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
        for query in range(queries if exists(parents) else 0):
            if not -1 <= parents[start + query] < query:
                return 5
        if queries > query_bound or keys > key_bound:
            return 6
        board[2], board[3] = max(board[2], queries), max(board[3], keys - first)
        board[4] += queries * (keys - first)
    return 0


@inlined
def locate(cache: Any, table: Any, request: int, key: int, page_size: int) -> Any:
    """cache[keys, D] from `key` on, and how many of them its page has left."""
    page = table[request, key // page_size] if exists(table) else request
    return cache[page, key % page_size :], page_size - key % page_size


@compiled
def masked_range(mask: Any, queries: int, keys: int) -> tuple[int, int]:
    """From the first key that any query sees to just past the last."""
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
        put(seen, j, 1 if mask[j] else 0)


@compiled
def mark_path(
    seen: Any, low: int, high: int, prefix: int, query: int, parents: Any, window: int
) -> None:
    """Sets seen[key − low] to 1 for the last `window` keys on the query's path."""
    end = min(high, prefix + query + 1)
    if exists(parents):
        end = prefix
        while query >= 0 and window > 0:
            put(seen, prefix + query - low, 1)
            query, window = parents[query], window - 1
    for key in range(max(low, end - window), end):
        put(seen, key - low, 1)
