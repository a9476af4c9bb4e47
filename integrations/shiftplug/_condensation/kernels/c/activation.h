// Instance norm, ReLU and 2 x 2 average pooling of one slab, while it is in the cache.
// A slab is followed by two more lines, for its mean and its inverse deviation. A pooled slab has a border.

#define SLAB(pixels) (((pixels) + 2) * BLOCK)
#define EPSILON 1e-5f

// `value` where `input` is positive, and else zero. A NaN passes, so that divergence is seen.
INLINE vector if_active(vector input, vector value) { return (vector)((mask)value & ~(input <= 0)); }

static void measure(float *slab, long pixels) {
    vector sums[4] = {0}, squares[4] = {0};  // of two pixels at a time, since a sum waits for the one before it
    // About one of the values: about zero, a flat image's variance would be lost in rounding.
    vector pivots[2] = {AT(slab + pixels / 3 * BLOCK), AT(slab + pixels / 3 * BLOCK + LANES)};
    for (const float *at = slab; at < slab + pixels * BLOCK; at += 2 * BLOCK)
        UNROLLED for (int part = 0; part < 4; part++) {
            vector value = AT(at + part * LANES) - pivots[part % 2];
            sums[part] += value, squares[part] += value * value;
        }
    for (int half = 0; half < 2; half++) {
        vector mean = (sums[half] + sums[half + 2]) / (float)pixels;
        vector variance = (squares[half] + squares[half + 2]) / (float)pixels - mean * mean;
        variance = if_active(variance, variance) + EPSILON;
        AT(slab + pixels * BLOCK + half * LANES) = mean + pivots[half];
        for (int lane = 0; lane < LANES; lane++)
            slab[(pixels + 1) * BLOCK + half * LANES + lane] = 1 / sqrtf(variance[lane]);
    }
}

#define EACH_POOL for (long y = 0; y < height; y += 2) for (long x = 0; x < width; x += 2)
#define POOLED (((y / 2 + 1) * (width / 2 + 2) + x / 2 + 1) * BLOCK + half)
#define PIXEL(corner) (((y + (corner) / 2) * width + x + (corner) % 2) * BLOCK + half)

static void activate(float *slab, long height, long width, const float *scale, const float *shift, float *pooled) {
    const float *moments = slab + height * width * BLOCK;
    measure(slab, height * width);
    memset(pooled, 0, sizeof(float) * (height / 2 + 2) * (width / 2 + 2) * BLOCK);
    for (int half = 0; half < BLOCK; half += LANES) {
        vector mean = AT(moments + half), gain = AT(scale + half) * AT(moments + BLOCK + half), bias = AT(shift + half);
        EACH_POOL {
            vector active[4];
            UNROLLED for (int corner = 0; corner < 4; corner++) {
                vector normal = (AT(slab + PIXEL(corner)) - mean) * gain + bias;
                active[corner] = if_active(normal, normal);
            }
            AT(pooled + POOLED) = 0.25f * ((active[0] + active[1]) + (active[2] + active[3]));
        }
    }
}

// From the gradient of `pooled` to that of the slab. Those of `scale` and `shift` are added to their totals.
static void activate_back(
    const float *slab, long height, long width, const float *scale, const float *shift, const float *pooled,
    float *gradient, float *scale_total, float *shift_total
) {
    const float *moments = slab + height * width * BLOCK, pixels = height * width;
    for (int half = 0; half < BLOCK; half += LANES) {
        vector mean = AT(moments + half), inverse = AT(moments + BLOCK + half);
        vector gain = AT(scale + half) * inverse, bias = AT(shift + half), sum = {0}, along = {0};
        EACH_POOL {
            vector share = 0.25f * AT(pooled + POOLED), passed[4], centred[4];
            UNROLLED for (int corner = 0; corner < 4; corner++) {
                centred[corner] = AT(slab + PIXEL(corner)) - mean;
                passed[corner] = if_active(centred[corner] * gain + bias, share);
            }
            sum += (passed[0] + passed[1]) + (passed[2] + passed[3]);
            along += passed[0] * centred[0] + passed[1] * centred[1] + passed[2] * centred[2] + passed[3] * centred[3];
        }
        AT(scale_total + half) += along * inverse, AT(shift_total + half) += sum;
        vector offset = -gain * sum / pixels, slope = -gain * along * inverse * inverse / pixels;
        EACH_POOL {
            vector share = 0.25f * gain * AT(pooled + POOLED);
            UNROLLED for (int corner = 0; corner < 4; corner++) {
                vector centred = AT(slab + PIXEL(corner)) - mean;
                AT(gradient + PIXEL(corner)) = if_active(centred * gain + bias, share) + (offset + slope * centred);
            }
        }
    }
}
