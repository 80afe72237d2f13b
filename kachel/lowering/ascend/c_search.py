"""The search of a tiling function, in C.

`tile_search.py` tries thousands of sizes. This has microseconds, so it starts from the same tiles,
and then makes the first moves that help until its trials are spent.
"""

SEARCH = """\
#define KACHEL_NO_FIT 1e300

typedef union { int64_t whole; double real; } kachel_value;
typedef struct {
    int64_t align, extent, is_summed; /* Given. */
    int64_t size, best, before, after, is_full;
} kachel_tile;
/* The predicted cycles with these sizes, or KACHEL_NO_FIT. Unless it is timed, 0 if they fit. */
typedef double (*kachel_cost)(const kachel_value *, const kachel_tile *, int is_timed);

/* Aligned, and at most the whole axis. */
static inline int64_t kachel_aligned(const kachel_tile *t, int64_t size) {
    size = size < 1 ? 1 : size < t->extent ? size : t->extent;
    return (size + t->align - 1) / t->align * t->align;
}

/* The smallest size that cuts the axis into as few tiles as this one does. */
static inline int64_t kachel_even(const kachel_tile *t, int64_t size) {
    const int64_t aligned = kachel_aligned(t, size), count = (t->extent + aligned - 1) / aligned;
    return kachel_aligned(t, (t->extent + count - 1) / count);
}

/* Raise all tiles to 2, 4, 8 and so on: together while that fits, and else one at a time. */
static inline void kachel_grow(
    kachel_cost cost, const kachel_value *v, kachel_tile *t, int n, int with_sums
) {
    for (int i = 0; i < n; i++) t[i].is_full = t[i].is_summed && !with_sums;
    for (int64_t size = 2, is_growing = 1; is_growing; size *= 2) {
        int changed = is_growing = 0;
        for (int i = 0; i < n; i++) {
            t[i].before = t[i].size;
            if (t[i].is_full || t[i].size >= t[i].extent) continue;
            is_growing = 1;
            if (t[i].size < size) t[i].size = kachel_aligned(t + i, size), changed++;
        }
        if (!changed || cost(v, t, 0) == 0) continue;
        for (int i = 0; i < n; i++) t[i].after = t[i].size, t[i].size = t[i].before;
        for (int i = 0; i < n; i++) {
            if (t[i].after == t[i].before) continue;
            t[i].size = t[i].after;
            if (changed == 1 || cost(v, t, 0) > 0) t[i].size = t[i].before, t[i].is_full = 1;
        }
    }
}

/* Keep the sizes if they beat the best so far, and else go back to the best. */
static inline int kachel_try(
    kachel_cost cost, const kachel_value *v, kachel_tile *t, int n, double *least, int *trials
) {
    const double cycles = cost(v, t, 1);
    const int is_better = cycles < *least;
    *trials -= cycles < KACHEL_NO_FIT ? 3 : 1;
    if (is_better) *least = cycles;
    for (int i = 0; i < n; i++) t[i].best = t[i].size = is_better ? t[i].size : t[i].best;
    return is_better;
}

static inline void kachel_search(
    kachel_cost cost, const kachel_value *v, kachel_tile *t, int n, int trials
) {
    double least = KACHEL_NO_FIT;
    trials *= 3; /* One that does not fit counts for a third. */
    for (int i = 0; i < n; i++) t[i].best = t[i].align;
    for (int with_sums = 0; with_sums < 2; with_sums++) {
        int has_sums = 0;
        for (int i = 0; i < n; i++) t[i].size = t[i].align, has_sums |= t[i].is_summed != 0;
        if (!with_sums && !has_sums) continue;
        if (!with_sums) kachel_grow(cost, v, t, n, 0);
        kachel_grow(cost, v, t, n, 1);
        kachel_try(cost, v, t, n, &least, &trials);
    }
    for (int has_moved = 1; has_moved && trials > 0;) {
        has_moved = 0;
        /* Resize one tile, to these many quarters of itself. */
        static const int quarters[] = {4, 8, 6, 2};
        for (int move = 0; move < 4 * n && trials > 0; move++) {
            kachel_tile *one = t + move % n;
            one->size = kachel_even(one, one->best * quarters[move / n] / 4);
            if (one->size != one->best) has_moved |= kachel_try(cost, v, t, n, &least, &trials);
        }
        /* Double one and halve another. */
        for (int move = 0; move < n * n && trials > 0; move++) {
            kachel_tile *grown = t + move / n, *shrunk = t + move % n;
            if (grown == shrunk || grown->best >= grown->extent) continue;
            if (shrunk->best == shrunk->align) continue;
            grown->size = kachel_even(grown, 2 * grown->best);
            shrunk->size = kachel_even(shrunk, shrunk->best / 2);
            has_moved |= kachel_try(cost, v, t, n, &least, &trials);
        }
    }
    /* Each tile grows to the largest size that fits, if that costs nothing. */
    for (int i = 0; i < n && trials > 0; i++) {
        int64_t low = t[i].best / t[i].align;
        int64_t high = kachel_aligned(t + i, t[i].extent) / t[i].align;
        for (; low < high; trials--) {
            const int64_t middle = high > 2 * low ? 2 * low : (low + high + 1) / 2;
            t[i].size = middle * t[i].align;
            if (cost(v, t, 0) > 0) high = middle - 1; else low = middle;
        }
        t[i].size = low * t[i].align;
        least *= 1.000001;
        if (t[i].size != t[i].best) kachel_try(cost, v, t, n, &least, &trials);
    }
}
"""
