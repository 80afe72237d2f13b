"""Kernels from dynamic programming, graphs and data frames."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.untuned.problem import Problem, with_numba


def _graph(rng: Any, nodes: int, edges: int, *, directed: bool = False) -> tuple[Any, Any]:
    """The row starts and the sorted neighbours of a random graph."""
    a, b = rng.integers(0, nodes, (2, edges))
    keys = np.unique(a * nodes + b if directed else np.r_[a * nodes + b, b * nodes + a])
    starts = np.searchsorted(keys, np.arange(nodes + 1) * nodes)
    return starts.astype("i4"), (keys % nodes).astype("i4")


def pair_hmm() -> Problem:
    """The likelihood of each read given a haplotype, by the forward algorithm of a pair HMM."""
    from numba import prange

    source = """
    op pair_hmm(reads: u8[B, R], error: f64[B, R], genome: u8[H]) -> (y: f64[B]):
        parallel b in B:
            same: f64[R + 1, H + 1]
            added: f64[R + 1, H + 1]
            lost: f64[R + 1, H + 1]
            lost[0, j] = 1 / H
            for i in R, j in H:
                prior = 1 - error[b, i] if reads[b, i] == genome[j] else error[b, i] / 3
                same[i + 1, j + 1] = prior * (0.998 * same[i, j] + 0.9 * (added[i, j] + lost[i, j]))
                added[i + 1, j + 1] = 0.001 * same[i, j + 1] + 0.1 * added[i, j + 1]
                lost[i + 1, j + 1] = 0.001 * same[i + 1, j] + 0.1 * lost[i + 1, j]
            y[b] = log10(sum(same[R, j] + added[R, j] for j in H + 1))
    """
    rng = np.random.default_rng(1)
    genome, error = rng.integers(0, 4, 230, "u1"), 10 ** -rng.uniform(1, 4, (96, 101))
    reads = genome[rng.integers(0, 129, (96, 1)) + np.arange(101)] ^ (rng.random((96, 101)) < error)

    def loops(reads: Any, error: Any, genome: Any) -> Any:
        h, y = len(genome), np.empty(len(reads))
        for b in prange(len(reads)):
            same, added, lost = np.zeros((2, h + 1)), np.zeros((2, h + 1)), np.zeros((2, h + 1))
            lost[0] = 1 / h
            for i in range(reads.shape[1]):
                old, new, base, e = i & 1, ~i & 1, reads[b, i], error[b, i]
                for j in range(h):
                    prior = 1 - e if base == genome[j] else e / 3
                    gaps = added[old, j] + lost[old, j]
                    same[new, j + 1] = prior * (0.998 * same[old, j] + 0.9 * gaps)
                    added[new, j + 1] = 0.001 * same[old, j + 1] + 0.1 * added[old, j + 1]
                run = lost[new, 0] = 0.0
                for j in range(h):
                    run = lost[new, j + 1] = 0.001 * same[new, j] + 0.1 * run
            last = reads.shape[1] & 1
            y[b] = np.log10(same[last].sum() + added[last].sum())
        return y

    return Problem(source, [reads, error, genome], with_numba(loops, reads, error, genome))


def job_selection() -> Problem:
    """Weighted interval scheduling: the best profit from the first jobs, in order of their ends."""
    source = """
    op job_selection(begin: i32[N], end: i32[N], profit: i32[N]) -> (best: i64[N + 1]):
        for n in N:
            low, high = 0, n
            while low < high:
                middle = (low + high) // 2
                if end[middle] <= begin[n]:
                    low = middle + 1
                else:
                    high = middle
            best[n + 1] = max(best[n], best[low] + profit[n])
    """
    rng, n = np.random.default_rng(2), 120_000
    end = np.sort(rng.integers(5000, 2_600_000, n, "i4"))
    inputs = end - rng.integers(1, 5000, n, "i4"), end, rng.integers(1, 1000, n, "i4")

    def loops(begin: Any, end: Any, profit: Any) -> Any:
        best = np.zeros(len(end) + 1, np.int64)
        for n in range(len(end)):
            low, high = 0, n
            while low < high:
                middle = (low + high) >> 1
                if end[middle] <= begin[n]:
                    low = middle + 1
                else:
                    high = middle
            best[n + 1] = max(best[n], best[low] + profit[n])
        return best

    return Problem(source, inputs, with_numba(loops, *inputs, parallel=False), tolerance=0)


def reorder_policy() -> Problem:
    """The least expected cost of each stock level over a year of weekly orders and demands."""
    from numba import prange

    source = """
    op reorder_policy(demand: f64[T, D], *, S: int) -> (cost: f64[S]):
        for t in reversed(range(T)):
            held[s] = sum(
                demand[t, d] * (0.1 * max(s - d, 0) + 5 * max(d - s, 0) + cost[max(s - d, 0)])
                for d in D
            ) for s in S
            cost[s] = min(held[u] + (40 + 2 * (u - s) if u > s else 0) for u in range(s, S))
    """
    demand = np.random.default_rng(3).dirichlet(np.ones(150), 52)

    def loops(demand: Any, levels: int) -> Any:
        cost, held = np.zeros(levels), np.empty(levels)
        for t in range(len(demand) - 1, -1, -1):
            for s in prange(levels):
                total = 0.0
                for d in range(demand.shape[1]):
                    surplus: Any = np.int64(s) - d
                    left, short = max(surplus, 0), max(-surplus, 0)
                    total += demand[t, d] * (0.1 * left + 5 * short + cost[left])
                held[s] = total
            for s in prange(levels):
                best, above = held[s], held[s + 1 :]
                for extra in range(len(above)):
                    best = min(best, above[extra] + (42 + 2 * extra))
                cost[s] = best
        return cost

    return Problem(source, [demand], with_numba(loops, demand, 501), {"S": 501})


def strong_components() -> Problem:
    """Tarjan's algorithm, which labels each node with the first node visited in its component."""
    source = """
    op strong_components(starts: i32[N + 1], to: i32[E]) -> (label: i32[N] = -1):
        order: i32[N]
        low: i32[N]
        path: i32[N]
        waiting: i32[N]
        edge[v] = starts[v] for v in N
        seen, count = 0, 0
        for root in N if order[root] == 0:
            path[0] = root
            depth = 1
            while depth > 0:
                v = path[depth - 1]
                if order[v] == 0:
                    seen += 1
                    order[v] = low[v] = seen
                    waiting[count] = v
                    count += 1
                if edge[v] < starts[v + 1]:
                    w = to[edge[v]]
                    edge[v] += 1
                    if order[w] == 0:
                        path[depth] = w
                        depth += 1
                    elif label[w] < 0:
                        low[v] min= order[w]
                    continue
                depth -= 1
                if low[v] == order[v]:
                    while label[v] < 0:
                        count -= 1
                        label[waiting[count]] = v
                else:
                    low[path[depth - 1]] min= low[v]
    """
    inputs = _graph(np.random.default_rng(4), 60_000, 171_000, directed=True)

    def loops(starts: Any, to: Any) -> Any:
        n, edge, seen, count = len(starts) - 1, starts.copy(), 0, 0
        label, order = np.full(n, -1, np.int32), np.zeros(n, np.int32)
        low, path, waiting = np.empty_like(order), np.empty_like(order), np.empty_like(order)
        for root in range(n):
            path[0], depth = root, 1 if order[root] == 0 else 0
            while depth > 0:
                v = path[depth - 1]
                if order[v] == 0:
                    order[v] = low[v] = seen = seen + 1
                    waiting[count], count = v, count + 1
                if edge[v] < starts[v + 1]:
                    w = to[edge[v]]
                    edge[v] += 1
                    if order[w] == 0:
                        path[depth], depth = w, depth + 1
                    elif label[w] < 0:
                        low[v] = min(low[v], order[w])
                    continue
                depth -= 1
                if low[v] == order[v]:
                    while label[v] < 0:
                        count -= 1
                        label[waiting[count]] = v
                else:
                    low[path[depth - 1]] = min(low[path[depth - 1]], low[v])
        return label

    return Problem(source, inputs, with_numba(loops, *inputs, parallel=False), tolerance=0)


def colour_refinement() -> Problem:
    """Weisfeiler and Leman's test: hash each node's colour with its neighbours', five times."""
    from numba import prange
    from scipy.sparse import csr_array

    source = """
    def mixed(h: u32) -> u32:
        h = (h ^ h >> 16) * 0x45d9f3b
        return h ^ h >> 16

    op colour_refinement(starts: i32[N + 1], to: i32[E]) -> (colour: u32[N] = 1):
        for step in 5:
            hashed[v] = mixed(colour[v])
            colour[v] = 31 * colour[v] + sum(hashed[to[e]] for e in range(starts[v], starts[v + 1]))
    """
    starts, to = _graph(np.random.default_rng(5), 83_500, 400_000)
    matrix = csr_array((np.ones(len(to), "u4"), to, starts), shape=(83_500, 83_500))

    def loops(starts: Any, to: Any) -> Any:
        n = len(starts) - 1
        colour, hashed = np.ones(n, np.uint32), np.empty(n, np.uint32)
        for _ in range(5):
            for v in prange(n):
                h = np.uint32((colour[v] ^ colour[v] >> 16) * 0x45D9F3B)
                hashed[v] = h ^ h >> 16
            for v in prange(n):
                total = 31 * colour[v]
                for w in to[starts[v] : starts[v + 1]]:
                    total += hashed[np.uint32(w)]
                colour[v] = total
        return colour

    def scipy() -> Any:
        colour = np.ones(len(starts) - 1, "u4")
        for _ in range(5):
            h = (colour ^ colour >> 16) * 0x45D9F3B
            colour = 31 * colour + matrix @ (h ^ h >> 16)
        return colour

    peers = {"SciPy": scipy, **with_numba(loops, starts, to)}
    return Problem(source, [starts, to], peers, tolerance=0)


def adamic_adar() -> Problem:
    """Score candidate links by their shared neighbours, of which the less connected count more."""
    from numba import prange

    source = """
    op adamic_adar(starts: i32[N + 1], to: i32[E], pairs: i32[P, 2]) -> (y: f32[P]):
        weight[v] = 1 / log(f32(max(starts[v + 1] - starts[v], 2)))
        parallel p in P:
            u, v = pairs[p, 0], pairs[p, 1]
            i, j = starts[u], starts[v]
            while i < starts[u + 1] and j < starts[v + 1]:
                a, b = to[i], to[j]
                if a == b:
                    y[p] += weight[a]
                i += a <= b
                j += b <= a
    """
    rng = np.random.default_rng(6)
    inputs = *_graph(rng, 4039, 88_234), rng.integers(0, 4039, (30_000, 2), "i4")

    def loops(starts: Any, to: Any, pairs: Any) -> Any:
        degree = np.maximum(starts[1:] - starts[:-1], 2).astype(np.float32)
        weight, y = np.float32(1) / np.log(degree), np.empty(len(pairs), np.float32)
        for p in prange(len(pairs)):
            u, v = pairs[p, 0], pairs[p, 1]
            left, right = to[starts[u] : starts[u + 1]], to[starts[v] : starts[v + 1]]
            i, j, total = 0, 0, np.float32(0)
            while i < len(left) and j < len(right):
                a, b = left[i], right[j]
                if a == b:
                    total += weight[a]
                i += a <= b
                j += b <= a
            y[p] = total
        return y

    return Problem(source, inputs, with_numba(loops, *inputs))


def take_strings() -> Problem:
    """Gather rows of a column of strings into one run of bytes."""
    from numba import prange

    source = """
    op take_strings(text: u8[L], starts: i32[N + 1], rows: i32[P], *, size: int) -> (y: u8[size]):
        at: i32[P + 1]
        for p in P:
            at[p + 1] = at[p] + starts[rows[p] + 1] - starts[rows[p]]
        parallel p in P:
            y[k] = text[starts[rows[p]] + k - at[p]] for k in range(at[p], at[p + 1])
    """
    rng = np.random.default_rng(7)
    lengths, rows = rng.integers(3, 48, 250_000), rng.integers(0, 250_000, 140_300, "i4")
    starts, size = np.r_[0, lengths.cumsum()].astype("i4"), int(lengths[rows].sum())
    inputs = rng.integers(97, 123, starts[-1], "u1"), starts, rows

    def loops(text: Any, starts: Any, rows: Any, size: int) -> Any:
        at, y = np.zeros(len(rows) + 1, np.int32), np.empty(size, np.uint8)
        for p in range(len(rows)):
            at[p + 1] = at[p] + starts[rows[p] + 1] - starts[rows[p]]
        for p in prange(len(rows)):
            word, place = text[starts[rows[p]] :], y[at[p] : at[p + 1]]
            for k in range(len(place)):
                place[k] = word[k]
        return y

    return Problem(source, inputs, with_numba(loops, *inputs, size), {"size": size}, tolerance=0)


def group_difference() -> Problem:
    """The change in each reading since the last row with the same key, or 0 at the first."""
    source = """
    op group_difference(key: i32[N], value: f64[N], *, groups: int) -> (y: f64[N]):
        last: f64[groups] = nan
        for n in N:
            y[n] = 0 if isnan(last[key[n]]) else value[n] - last[key[n]]
            last[key[n]] = value[n]
    """
    rng = np.random.default_rng(8)
    key, value = rng.integers(0, 7300, 1_250_000, "i4"), rng.normal(20, 5, 1_250_000)

    def loops(key: Any, value: Any, groups: int) -> Any:
        last, seen, y = np.zeros(groups), np.zeros(groups, np.bool_), np.empty_like(value)
        for n in range(len(key)):
            k = np.uint32(key[n])
            y[n] = value[n] - last[k] if seen[k] else 0.0
            last[k], seen[k] = value[n], True
        return y

    peers = with_numba(loops, key, value, 7300, parallel=False)
    return Problem(source, [key, value], peers, {"groups": 7300})


def quantile_codes() -> Problem:
    """Replace each value of a table by the number of its column's cut points that it reaches."""
    import torch
    from numba import prange

    source = """
    op quantile_codes(x: f32[C, N], cuts: f32[C, Q]) -> (y: u8[C, N]):
        parallel c in C, n in N:
            low, high = 0, Q
            while low < high:
                middle = (low + high) // 2
                if cuts[c, middle] <= x[c, n]:
                    low = middle + 1
                else:
                    high = middle
            y[c, n] = low
    """
    x = np.random.default_rng(9).lognormal(0, 1, (13, 32_561)).astype("f4")
    cuts = np.quantile(x, np.arange(1, 100) / 100, axis=1).T.astype("f4", order="C")

    def loops(x: Any, cuts: Any) -> Any:
        y = np.empty(x.shape, np.uint8)
        for c in prange(len(x)):
            for n in range(x.shape[1]):
                low, high = 0, cuts.shape[1]
                while low < high:
                    middle = (low + high) >> 1
                    if cuts[c, middle] <= x[c, n]:
                        low = middle + 1
                    else:
                        high = middle
                y[c, n] = low
        return y

    def numpy() -> Any:
        return np.array([np.searchsorted(cuts[c], x[c], "right") for c in range(len(x))], "u1")

    def pytorch() -> Any:
        codes = torch.searchsorted(torch.from_numpy(cuts), torch.from_numpy(x), right=True)
        return codes.to(torch.uint8).numpy()

    peers = {"NumPy": numpy, "PyTorch": pytorch, **with_numba(loops, x, cuts)}
    return Problem(source, [x, cuts], peers, tolerance=0)


PROBLEMS = [
    pair_hmm,
    job_selection,
    reorder_policy,
    strong_components,
    colour_refinement,
    adamic_adar,
    take_strings,
    group_difference,
    quantile_codes,
]
