// The first convolution. It has too few inputs for Winograd's, so it is a product with the image's 3 x 3 patches.
// A "tap" is one value of a patch. Patches are (taps, pixels), and the kernel is (output blocks, taps, BLOCK).

typedef struct {
    long channels, height, width, padding;
} Image;

INLINE long round_up(long count, long unit) { return (count + unit - 1) / unit * unit; }
INLINE long map_height(Image image) { return image.height + 2 * image.padding - 2; }
INLINE long map_width(Image image) { return image.width + 2 * image.padding - 2; }
INLINE long taps_of(Image image) { return round_up(9 * image.channels, 2); }  // `product` wants even rows
INLINE long patch_row(Image image) { return map_height(image) * map_width(image) + BLOCK; }

// Writes only what lies within the image. The rest of `patches` must already be zero.
static void to_patches(const float *pixels, Image image, float *patches) {
    for (long tap = 0; tap < 9 * image.channels; tap++) {
        long down = tap % 9 / 3 - image.padding, right = tap % 3 - image.padding;
        long first = MAX(0, -right), last = MIN(map_width(image), image.width - right);
        for (long y = MAX(0, -down); y < MIN(map_height(image), image.height - down); y++) {
            const float *from = pixels + (tap / 9 * image.height + y + down) * image.width + right + first;
            float *to = patches + tap * patch_row(image) + y * map_width(image) + first;
            memcpy(to, from, sizeof(float) * (last - first));
        }
    }
}

// From the patches' gradient, which is (pixels, taps rounded up to blocks), to the image's.
static void to_patches_back(const float *patches, Image image, float *pixels) {
    long step = round_up(taps_of(image), BLOCK);
    memset(pixels, 0, sizeof(float) * image.channels * image.height * image.width);
    for (long y = 0; y < map_height(image); y++)
        for (long tap = 0; tap < 9 * image.channels; tap++) {
            long row = y + tap % 9 / 3 - image.padding, right = tap % 3 - image.padding;
            if (row < 0 || row >= image.height) continue;
            for (long x = MAX(0, -right); x < MIN(map_width(image), image.width - right); x++)
                pixels[(tap / 9 * image.height + row) * image.width + x + right] +=
                    patches[(y * map_width(image) + x) * step + tap];
        }
}

// PyTorch's weight to the kernel, and to its transpose: (outputs, taps rounded up to blocks).
static void to_first_kernel(const float *weight, Image image, long outputs, float *kernel, float *transposed) {
    long taps = 9 * image.channels, step = round_up(taps_of(image), BLOCK);
    memset(transposed, 0, sizeof(float) * outputs * step);
    for (long output = 0; output < outputs; output++)
        for (long tap = 0; tap < taps; tap++)
            kernel[(output / BLOCK * taps_of(image) + tap) * BLOCK + output % BLOCK] = transposed[output * step + tap] =
                weight[output * taps + tap];
}

// As `to_kernel_back`.
static void to_first_kernel_back(
    const float *kernels, long count, long stride, Image image, long outputs, float *weight
) {
    for (long output = 0; output < outputs; output++)
        for (long tap = 0; tap < 9 * image.channels; tap++) {
            float sum = 0;
            for (long each = 0; each < count; each++)
                sum += kernels[each * stride + (output / BLOCK * taps_of(image) + tap) * BLOCK + output % BLOCK];
            *weight++ = sum;
        }
}

static void first_convolution(const float *patches, Image image, const float *kernel, float *slab) {
    Left left = {patches, 1, 9 * image.channels, 1, patch_row(image), 0};
    product(map_height(image) * map_width(image), left, kernel, BLOCK, 0, slab, BLOCK, 0);
}

// Adds one slab's part to the kernel's gradient, in runs of pixels that stay in the nearest cache.
static void first_convolution_back(const float *patches, Image image, const float *slab, float *kernel) {
    for (long pixel = 0; pixel < map_height(image) * map_width(image); pixel += 256) {
        Left left = {patches + pixel, 1, 256, patch_row(image), 1, 0};
        product(taps_of(image), left, slab + pixel * BLOCK, BLOCK, 0, kernel, BLOCK, 1);
    }
}

// From the gradients of all an image's slabs to that of its pixels. `patches` is room to work in.
static void first_convolution_to_image(
    const float *slabs, Image image, long outputs, const float *transposed, float *patches, float *pixels
) {
    long count = map_height(image) * map_width(image), step = round_up(taps_of(image), BLOCK);
    Left left = {slabs, outputs / BLOCK, BLOCK, BLOCK, 1, SLAB(count)};
    for (long tap = 0; tap < step; tap += BLOCK)
        product(count, left, transposed + tap, step, 0, patches + tap, step, 0);
    to_patches_back(patches, image, pixels);
}
