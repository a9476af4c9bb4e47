// The ConvNet's passes, for native.py. Each thread takes its share of the images, a small group at a time.
// The convolutions' biases are left out: instance norm removes them.
//
// The first map's sides are multiples of 16, and at least 32. The widths are multiples of 32.

#include <math.h>
#include <string.h>
#include <sys/param.h>

#include "product.h"
#include "activation.h"
#include "patches.h"
#include "winograd.h"

#define GROUP_PIXELS (6 * 32 * 32)  // enough tiles to be worth reading a kernel for, and few enough for the cache

typedef struct {
    float *kernel, *scale, *shift;
} Layer;

// What native.py fills in. A pass does what its non-null pointers ask for.
typedef struct {
    Image image;
    long widths[3], classes, count, threads;
    Layer layers[3], layer_gradients[3];
    float *head, *head_bias;
    float *images, *features, *kept;  // `kept` has each image's slabs, for a later backward pass
    float *targets, *logits, *errors;  // all (count, classes); errors are the mean cross-entropy's gradient
    float *feature_gradients, *image_gradients;
    float *memory;
} Pass;

// One thread's memory. The kernels are shared by all.
typedef struct {
    float *kernels[3], *transposed[3];
    Layer totals[3];
    float *tiles[3], *products, *patches, *patch_gradients, *pooled, *slabs, *kept, *feature_gradients;
    long shared_size, own_size;
} Memory;

#define HEIGHT(layer) (map_height(pass->image) >> (layer))
#define WIDTH(layer) (map_width(pass->image) >> (layer))
#define PIXELS(layer) (HEIGHT(layer) * WIDTH(layer))
#define TILES(layer) (PIXELS(layer) / 16)
#define BLOCKS(layer) (pass->widths[layer] / BLOCK)
#define FEATURES (pass->widths[2] * PIXELS(3))
#define IMAGE_SIZE (pass->image.channels * pass->image.height * pass->image.width)
#define GROUP MAX(1, GROUP_PIXELS / PIXELS(0))
#define KERNEL_SIZE(inputs, outputs) ((outputs) / BLOCK * 36 * PLANE(inputs))

// Where a layer's slabs start among those of one image. Layer 3 gives the size of them all.
long kept_offset(const Pass *pass, long layer) {
    return layer ? kept_offset(pass, layer - 1) + BLOCKS(layer - 1) * SLAB(PIXELS(layer - 1)) : 0;
}

static Memory memory_of(const Pass *pass, long thread) {
    Memory memory;
    long used = 0, first = pass->widths[0], taps = round_up(taps_of(pass->image), BLOCK);
    float *start = pass->memory;
#define TAKE(size) (used += round_up(size, BLOCK), start + used - round_up(size, BLOCK))
    memory.kernels[0] = TAKE(first * taps), memory.transposed[0] = TAKE(first * taps);
    for (int layer = 1; layer < 3; layer++) {
        memory.kernels[layer] = TAKE(KERNEL_SIZE(pass->widths[layer - 1], pass->widths[layer]));
        memory.transposed[layer] = TAKE(KERNEL_SIZE(pass->widths[layer], pass->widths[layer - 1]));
    }
    memory.shared_size = used;
    start += thread ? thread * memory_of(pass, 0).own_size : 0;
    for (int layer = 0; layer < 3; layer++) {
        long width = pass->widths[layer];
        memory.totals[layer].kernel = TAKE(layer ? KERNEL_SIZE(pass->widths[layer - 1], width) : first * taps);
        memory.totals[layer].scale = TAKE(width), memory.totals[layer].shift = TAKE(width);
        memory.tiles[layer] = TAKE(layer ? BLOCKS(layer - 1) * GROUP * TILES(layer) * TILE : 0);
    }
    memory.products = TAKE(GROUP * MAX(BLOCKS(1) * TILES(1), BLOCKS(2) * TILES(2)) * TILE);
    memory.patches = TAKE(taps_of(pass->image) * patch_row(pass->image));
    memory.patch_gradients = TAKE(taps * PIXELS(0));
    memory.pooled = TAKE((HEIGHT(1) + 2) * (WIDTH(1) + 2) * BLOCK);
    memory.slabs = TAKE(kept_offset(pass, 1));
    memory.kept = TAKE(GROUP * kept_offset(pass, 3));
    memory.feature_gradients = TAKE(GROUP * FEATURES);
    memory.own_size = used - memory.shared_size;
    return memory;
}

long memory_size(const Pass *pass) {
    Memory memory = memory_of(pass, 0);
    return memory.shared_size + pass->threads * memory.own_size;
}

#define KEPT (kept + image * kept_offset(pass, 3) + kept_offset(pass, layer) + block * SLAB(PIXELS(layer)))
#define OWN_TILES(tiles, layer) ((tiles) + (block * count + image) * TILES(layer) * TILE)
#define EACH_FEATURE \
    for (long y = 0; y < HEIGHT(3); y++) for (long x = 0; x < WIDTH(3); x++) for (long lane = 0; lane < BLOCK; lane++)
#define IN_FEATURES (image * FEATURES + ((block * BLOCK + lane) * HEIGHT(3) + y) * WIDTH(3) + x)
#define IN_POOLED (((y + 1) * (WIDTH(3) + 2) + x + 1) * BLOCK + lane)

static void forward(const Pass *pass, const Memory *memory, long first, long count, float *kept) {
    float *features = pass->features + first * FEATURES;
    for (int layer = 0; layer < 3; layer++) {
        const Layer weights = pass->layers[layer];
        const long height = HEIGHT(layer), width = WIDTH(layer), taps = taps_of(pass->image);
        if (layer)
            multiply(memory->tiles[layer], count * TILES(layer), pass->widths[layer - 1], memory->kernels[layer],
                     pass->widths[layer], memory->products);
        for (long image = 0; image < count; image++) {
            if (!layer) to_patches(pass->images + (first + image) * IMAGE_SIZE, pass->image, memory->patches);
            for (long block = 0; block < BLOCKS(layer); block++) {
                float *slab = kept ? KEPT : memory->slabs;
                const long channel = block * BLOCK;
                if (layer) from_tiles(OWN_TILES(memory->products, layer), height, width, slab);
                else first_convolution(memory->patches, pass->image, memory->kernels[0] + channel * taps, slab);
                activate(slab, height, width, weights.scale + channel, weights.shift + channel, memory->pooled);
                if (layer == 2) EACH_FEATURE features[IN_FEATURES] = memory->pooled[IN_POOLED];
                else to_tiles(memory->pooled, height / 2, width / 2, OWN_TILES(memory->tiles[layer + 1], layer + 1));
            }
        }
    }
}

// To the images, or to the weights. The weights' gradient needs the tiles that `forward` just left.
// `add` is false for a thread's first group, so that the large totals need not be cleared.
static void backward(
    const Pass *pass, const Memory *memory, long first, long count, const float *kept, const float *features, int add
) {
    const int to_weights = !!pass->targets;
    float *pooled = memory->pooled;
    for (int layer = 2; layer >= 0; layer--) {
        const Layer weights = pass->layers[layer], totals = memory->totals[layer];
        const long height = HEIGHT(layer), width = WIDTH(layer), taps = taps_of(pass->image);
        for (long image = 0; image < count; image++) {
            const long pixels = (first + image) * IMAGE_SIZE;
            if (!layer && to_weights) to_patches(pass->images + pixels, pass->image, memory->patches);
            for (long block = 0; block < BLOCKS(layer); block++) {
                float *slab = memory->slabs + (layer || to_weights ? 0 : block * SLAB(PIXELS(0)));
                const long channel = block * BLOCK;
                if (layer == 2) EACH_FEATURE pooled[IN_POOLED] = features[IN_FEATURES];
                else to_tiles_back(OWN_TILES(memory->tiles[layer + 1], layer + 1), height / 2, width / 2, pooled);
                activate_back(KEPT, height, width, weights.scale + channel, weights.shift + channel, pooled, slab,
                              totals.scale + channel, totals.shift + channel);
                if (layer) from_tiles_back(slab, height, width, OWN_TILES(memory->products, layer));
                else if (to_weights)
                    first_convolution_back(memory->patches, pass->image, slab, totals.kernel + channel * taps);
            }
            if (!layer && !to_weights)
                first_convolution_to_image(memory->slabs, pass->image, pass->widths[0], memory->transposed[0],
                                           memory->patch_gradients, pass->image_gradients + pixels);
        }
        if (!layer) break;
        const long tiles = count * TILES(layer), inputs = pass->widths[layer - 1], outputs = pass->widths[layer];
        if (to_weights)
            multiply_back(memory->tiles[layer], tiles, inputs, memory->products, outputs, totals.kernel, add);
        multiply(memory->products, tiles, outputs, memory->transposed[layer], inputs, memory->tiles[layer]);
    }
}

// One image's logits and errors, and the gradient of its features.
static void classify(const Pass *pass, long image, float *gradient) {
    const long classes = pass->classes, size = FEATURES;
    const float *features = pass->features + image * size, *targets = pass->targets + image * classes;
    float *logits = pass->logits + image * classes, *errors = pass->errors + image * classes;
    float largest = -INFINITY, total = 0;
    for (long class = 0; class < classes; class++) {
        vector sums[4] = {0};
        for (long at = 0; at < size; at += 4 * LANES)
            UNROLLED for (int part = 0; part < 4; part++)
                sums[part] += AT(features + at + part * LANES) * AT(pass->head + class * size + at + part * LANES);
        vector sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        logits[class] = pass->head_bias[class];
        for (int lane = 0; lane < LANES; lane++) logits[class] += sum[lane];
        largest = MAX(largest, logits[class]);
    }
    // Far below the largest, the terms would be denormal, which is very slow and changes nothing.
    for (long class = 0; class < classes; class++)
        total += errors[class] = logits[class] - largest < -40 ? 0 : expf(logits[class] - largest);
    memset(gradient, 0, sizeof(float) * size);
    for (long class = 0; class < classes; class++) {
        const float error = errors[class] = (errors[class] / total - targets[class]) / pass->count;
        for (long at = 0; at < size; at += LANES) AT(gradient + at) += error * AT(pass->head + class * size + at);
    }
}

static void run_share(const Pass *pass, long thread) {
    const Memory memory = memory_of(pass, thread);
    const long start = pass->count * thread / pass->threads, size = pass->count * (thread + 1) / pass->threads - start;
    const long groups = (size + GROUP - 1) / GROUP;
    memset(memory.patches, 0, sizeof(float) * taps_of(pass->image) * patch_row(pass->image));
    memset(memory.totals[0].kernel, 0, sizeof(float) * taps_of(pass->image) * pass->widths[0]);
    for (int layer = 0; layer < 3; layer++) {
        memset(memory.totals[layer].scale, 0, sizeof(float) * pass->widths[layer]);
        memset(memory.totals[layer].shift, 0, sizeof(float) * pass->widths[layer]);
    }
    for (long group = 0; group < groups; group++) {
        const long first = start + size * group / groups, count = start + size * (group + 1) / groups - first;
        float *kept = pass->kept ? pass->kept + first * kept_offset(pass, 3) : pass->targets ? memory.kept : NULL;
        if (pass->feature_gradients) {
            backward(pass, &memory, first, count, kept, pass->feature_gradients + first * FEATURES, 0);
            continue;
        }
        forward(pass, &memory, first, count, kept);
        if (!pass->targets) continue;
        for (long image = 0; image < count; image++)
            classify(pass, first + image, memory.feature_gradients + image * FEATURES);
        backward(pass, &memory, first, count, kept, memory.feature_gradients, group > 0);
    }
}

// The threads' totals are summed in order, so the same call gives the same bits.
static void sum_gradients(const Pass *pass, const Memory *memory) {
    for (int layer = 0; layer < 3; layer++) {
        const Layer totals = memory->totals[layer], sums = pass->layer_gradients[layer];
        const long width = pass->widths[layer], stride = memory->own_size;
        if (layer) to_kernel_back(totals.kernel, pass->threads, stride, pass->widths[layer - 1], width, sums.kernel);
#pragma omp single nowait
        {
            if (!layer) to_first_kernel_back(totals.kernel, pass->threads, stride, pass->image, width, sums.kernel);
            for (long channel = 0; channel < width; channel++) {
                sums.scale[channel] = sums.shift[channel] = 0;
                for (long thread = 0; thread < pass->threads; thread++) {
                    sums.scale[channel] += totals.scale[thread * stride + channel];
                    sums.shift[channel] += totals.shift[thread * stride + channel];
                }
            }
        }
    }
}

// No thread may be without an image.
void run(const Pass *pass) {
    const Memory memory = memory_of(pass, 0);
    to_first_kernel(pass->layers[0].kernel, pass->image, pass->widths[0], memory.kernels[0], memory.transposed[0]);
#pragma omp parallel num_threads(pass->threads)
    {
        for (int layer = 1; layer < 3; layer++) {
            const float *weight = pass->layers[layer].kernel;
            const long inputs = pass->widths[layer - 1], outputs = pass->widths[layer];
            if (!pass->feature_gradients) to_kernel(weight, inputs, 9, outputs, 9 * inputs, memory.kernels[layer]);
            if (pass->feature_gradients || pass->targets)
                to_kernel(weight, outputs, 9 * inputs, inputs, 9, memory.transposed[layer]);
        }
#pragma omp barrier
#pragma omp for schedule(static)
        for (long thread = 0; thread < pass->threads; thread++) run_share(pass, thread);
        if (pass->targets) sum_gradients(pass, &memory);
    }
}
