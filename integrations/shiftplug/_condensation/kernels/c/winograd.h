// Winograd's F(4 x 4, 3 x 3), at the points of winograd.py: output tile = A [(G kernel) * (B input tile)].
// Each map is applied down and then across. Its transpose, named *_back, carries the gradient.
//
// Tiles are (blocks, tiles, 36, BLOCK), and kernels (36, output blocks, inputs, BLOCK). Both have one spare line
// after each run of lines, so that strides do not all fall in the same few sets of the cache.

#define TILE (37 * BLOCK)
#define PLANE(inputs) (((inputs) + 1) * BLOCK)
#define PLACE (outputs / BLOCK * PLANE(inputs))
#define SMALL 0.70710678f  // the points are 0, +-SMALL, +-LARGE and infinity
#define LARGE 1.41421356f

INLINE void input_map(const vector *d, vector *t) {
    vector even = d[4] - 2 * d[2], odd = d[3] - 2 * d[1];
    t[1] = even + SMALL * odd, t[2] = even - SMALL * odd;
    even = d[4] - 0.5f * d[2], odd = d[3] - 0.5f * d[1];
    t[3] = even + LARGE * odd, t[4] = even - LARGE * odd;
    t[0] = d[0] - 2.5f * d[2] + d[4], t[5] = d[1] - 2.5f * d[3] + d[5];
}

INLINE void input_map_back(const vector *t, vector *d) {
    vector even = t[1] + t[2], odd = SMALL * (t[1] - t[2]), far_even = t[3] + t[4], far_odd = LARGE * (t[3] - t[4]);
    d[0] = t[0], d[2] = -2.5f * t[0] - 2 * even - 0.5f * far_even, d[4] = t[0] + even + far_even;
    d[1] = t[5] - 2 * odd - 0.5f * far_odd, d[3] = odd + far_odd - 2.5f * t[5], d[5] = t[5];
}

INLINE void output_map(const vector *m, vector *y) {
    vector even = m[1] + m[2], odd = SMALL * (m[1] - m[2]), far_even = m[3] + m[4], far_odd = LARGE * (m[3] - m[4]);
    y[0] = m[0] + even + far_even, y[2] = 0.5f * even + 2 * far_even;
    y[1] = odd + far_odd, y[3] = m[5] + 0.5f * odd + 2 * far_odd;
}

INLINE void output_map_back(const vector *y, vector *m) {
    vector even = y[0] + 0.5f * y[2], odd = y[1] + 0.5f * y[3];
    m[1] = even + SMALL * odd, m[2] = even - SMALL * odd;
    even = y[0] + 2 * y[2], odd = y[1] + 2 * y[3];
    m[3] = even + LARGE * odd, m[4] = even - LARGE * odd;
    m[0] = y[0], m[5] = y[3];
}

INLINE void kernel_map(const vector *w, vector *u) {
    vector even = (w[0] + 0.5f * w[2]) * (-2.f / 3), odd = w[1] * (-2 * SMALL / 3);
    u[1] = even + odd, u[2] = even - odd;
    even = (w[0] + 2 * w[2]) * (1.f / 6), odd = w[1] * (LARGE / 6);
    u[3] = even + odd, u[4] = even - odd;
    u[0] = w[0], u[5] = w[2];
}

INLINE void kernel_map_back(const vector *u, vector *w) {
    vector even = (u[1] + u[2]) * (-2.f / 3), far_even = (u[3] + u[4]) * (1.f / 6);
    w[0] = u[0] + even + far_even, w[2] = u[5] + 0.5f * even + 2 * far_even;
    w[1] = (u[1] - u[2]) * (-2 * SMALL / 3) + (u[3] - u[4]) * (LARGE / 6);
}

// A square of blocks, with its strides in floats.
typedef struct {
    float *at;
    long side, row, column;
} Square;

INLINE void transform(void map(const vector *, vector *), Square from, Square to, const int add) {
    for (int half = 0; half < BLOCK; half += LANES) {
        vector line[6], down[6][6], across[6];
        UNROLLED for (int x = 0; x < from.side; x++) {
            UNROLLED for (int y = 0; y < from.side; y++) line[y] = AT(from.at + y * from.row + x * from.column + half);
            map(line, down[x]);
        }
        UNROLLED for (int y = 0; y < to.side; y++) {
            UNROLLED for (int x = 0; x < from.side; x++) line[x] = down[x][y];
            map(line, across);
            UNROLLED for (int x = 0; x < to.side; x++) {
                float *place = to.at + y * to.row + x * to.column + half;
                if (add) across[x] += AT(place);
                AT(place) = across[x];
            }
        }
    }
}

// A slab with a border of one pixel, and a slab without, against their tiles.
#define EACH_TILE for (long y = 0; y < height; y += 4) for (long x = 0; x < width; x += 4, tiles += TILE)
#define IN_TILES (Square){tiles, 6, 6 * BLOCK, BLOCK}
#define IN_BORDERED (Square){slab + (y * (width + 2) + x) * BLOCK, 6, (width + 2) * BLOCK, BLOCK}
#define IN_SLAB (Square){slab + (y * width + x) * BLOCK, 4, width * BLOCK, BLOCK}

static void to_tiles(float *slab, long height, long width, float *tiles) {
    EACH_TILE transform(input_map, IN_BORDERED, IN_TILES, 0);
}

static void to_tiles_back(float *tiles, long height, long width, float *slab) {
    memset(slab, 0, sizeof(float) * (height + 2) * (width + 2) * BLOCK);
    EACH_TILE transform(input_map_back, IN_TILES, IN_BORDERED, 1);
}

static void from_tiles(float *tiles, long height, long width, float *slab) {
    EACH_TILE transform(output_map, IN_TILES, IN_SLAB, 0);
}

static void from_tiles_back(float *slab, long height, long width, float *tiles) {
    EACH_TILE transform(output_map_back, IN_SLAB, IN_TILES, 0);
}

// PyTorch's weight to a kernel. With the two strides and the two counts swapped, it gives the kernel's transpose.
static void to_kernel(
    const float *weight, long inputs, long input_step, long outputs, long output_step, float *kernel
) {
#pragma omp for collapse(2) nowait
    for (long block = 0; block < outputs / BLOCK; block++)
        for (long input = 0; input < inputs; input++) {
            float taps[9 * BLOCK], *to = kernel + block * PLANE(inputs) + input * BLOCK;
            for (long lane = 0; lane < BLOCK; lane++)
                for (long tap = 0; tap < 9; tap++)
                    taps[tap * BLOCK + lane] = weight[(block * BLOCK + lane) * output_step + input * input_step + tap];
            Square spread = {to, 6, 6 * PLACE, PLACE};
            transform(kernel_map, (Square){taps, 3, 3 * BLOCK, BLOCK}, spread, 0);
        }
}

// The sum of `count` gradients of a kernel, `stride` floats apart, as the gradient of PyTorch's weight.
static void to_kernel_back(float *kernels, long count, long stride, long inputs, long outputs, float *weight) {
#pragma omp for collapse(2) nowait
    for (long block = 0; block < outputs / BLOCK; block++)
        for (long input = 0; input < inputs; input++) {
            float taps[9 * BLOCK] = {0}, *from = kernels + block * PLANE(inputs) + input * BLOCK;
            for (long each = 0; each < count; each++) {
                Square spread = {from + each * stride, 6, 6 * PLACE, PLACE};
                transform(kernel_map_back, spread, (Square){taps, 3, 3 * BLOCK, BLOCK}, 1);
            }
            for (long lane = 0; lane < BLOCK; lane++)
                for (long tap = 0; tap < 9; tap++)
                    weight[((block * BLOCK + lane) * inputs + input) * 9 + tap] = taps[tap * BLOCK + lane];
        }
}

// The convolution itself: 36 products, of `count` tiles with the kernel.
static void multiply(const float *tiles, long count, long inputs, const float *kernel, long outputs, float *result) {
    for (long place = 0; place < 36; place++)
        for (long block = 0; block < outputs / BLOCK; block++) {
            Left left = {tiles + place * BLOCK, inputs / BLOCK, BLOCK, TILE, 1, count * TILE, 6 * TILE};
            const float *plane = kernel + place * PLACE + block * PLANE(inputs);
            float *to = result + block * count * TILE + place * BLOCK;
            product(count, left, plane, BLOCK, PLANE(inputs), to, TILE, 0);
        }
}

// The gradient of `multiply` with respect to its kernel, given that of its result.
static void multiply_back(
    const float *tiles, long count, long inputs, const float *result, long outputs, float *kernel, int add
) {
    for (long place = 0; place < 36; place++)
        for (long block = 0; block < outputs / BLOCK; block++)
            for (long input = 0; input < inputs; input += BLOCK) {
                Left left = {tiles + input / BLOCK * count * TILE + place * BLOCK, 1, count, 1, TILE, 0};
                float *to = kernel + place * PLACE + block * PLANE(inputs) + input * BLOCK;
                const float *right = result + block * count * TILE + place * BLOCK;
                product(BLOCK, left, right, TILE, count * TILE, to, BLOCK, add);
            }
}
