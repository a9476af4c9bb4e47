// Vectors, and the one matrix product that every convolution here comes down to.
// Channels are kept in blocks of two vectors. A "slab" is one block of one image's feature map: (pixels, BLOCK).

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif
#define BLOCK (2 * LANES)

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 6")
#define AT(pointer) (*(vector *)(pointer))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int mask __attribute__((vector_size(4 * LANES)));

// The left factor of a product. Its columns come in `runs` of `length`. The rest are strides, in floats.
// `next`, like a product's `b_next`, leads to what will be read soon and is not yet in the cache; or is zero.
typedef struct {
    const float *at;
    long runs, length, row, column, run, next;
} Left;

INLINE void product_of_rows(
    const int rows, Left a, const float *b, long b_row, long b_next, float *c, long c_row, int add
) {
    vector low[6], high[6];
    UNROLLED for (int r = 0; r < rows; r++) {
        __builtin_prefetch(c + (r + rows) * c_row);
        low[r] = add ? AT(c + r * c_row) : (vector){0};
        high[r] = add ? AT(c + r * c_row + LANES) : (vector){0};
    }
    for (long run = 0; run < a.runs; run++) {
        const float *column = a.at + run * a.run;
        if (a.next) UNROLLED for (int r = 0; r < rows; r++) __builtin_prefetch(column + r * a.row + a.next);
        for (long k = 0; k < a.length; k++, column += a.column, b += b_row) {
            if (b_next) __builtin_prefetch(b + b_next, 0, 2);
            vector b_low = AT(b), b_high = AT(b + LANES);
            UNROLLED for (int r = 0; r < rows; r++) {
                low[r] += column[r * a.row] * b_low;
                high[r] += column[r * a.row] * b_high;
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        AT(c + r * c_row) = low[r];
        AT(c + r * c_row + LANES) = high[r];
    }
}

// c = a b, or c += a b. `b` and `c` have BLOCK columns, and `rows` is even and at least 4.
// Six rows at a time fill AVX2's sixteen registers. Four make up the rest.
INLINE void product(long rows, Left a, const float *b, long b_row, long b_next, float *c, long c_row, int add) {
    for (; rows == 6 || rows >= 10; rows -= 6, a.at += 6 * a.row, c += 6 * c_row)
        product_of_rows(6, a, b, b_row, b_next, c, c_row, add);
    for (; rows; rows -= 4, a.at += 4 * a.row, c += 4 * c_row)
        product_of_rows(4, a, b, b_row, b_next, c, c_row, add);
}
