/* The low-precision update in one pass over host memory. `chunked.py` is its reference.
 *
 * A tile is decoded into fp32 arrays on the stack, updated and encoded again. Each loop is simple
 * enough for the compiler to vectorise.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { BLOCK = 16, TILE = 1024, MIN_PARALLEL = 1 << 15 };
enum Format { FP32, BF16, INT8, UINT8 };
enum Rule { ADAMW, SGD, NESTEROV };
#define MIN_SCALE 0x1p-90f

typedef struct {
    void *values;
    uint16_t *scales;
    int32_t format;
    uint32_t key;
} Stored;

typedef struct {
    int32_t rule;
    float lr, weight_decay, beta1, beta2, rest1, rest2, eps; /* a rest is 1 - beta */
} Update;

static inline uint32_t bits_of(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
static inline float float_of(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline float from_bf16(uint16_t half) { return float_of((uint32_t)half << 16); }

static inline uint32_t mix(uint32_t bits) {
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
    return bits ^ (bits >> 16);
}

static inline float expand(float code, int is_signed) {
    return is_signed ? code * fabsf(code) : (code * code) * (code * code);
}

static inline float top_level(int is_signed) { return is_signed ? 16129.0f : 4228250625.0f; }

static inline void decode_blocks(Stored in, int64_t at, int n, float *restrict x, int is_signed) {
    const int8_t *codes = (const int8_t *)in.values + at;
    const float unit = is_signed ? (float)(1 / 16129.0) : (float)(1 / 4228250625.0);
    for (int i = 0; i < n; i++) x[i] = expand(is_signed ? codes[i] : (uint8_t)codes[i], is_signed);
    for (int block = 0; block < n; block += BLOCK) {
        float scale = from_bf16(in.scales[(at + block) / BLOCK]) * unit;
#pragma omp simd
        for (int i = 0; i < BLOCK; i++) x[block + i] *= scale;
    }
}

static void decode(Stored in, int64_t at, int n, float *restrict x) {
    const uint16_t *halves = (const uint16_t *)in.values + at;
    if (in.format == FP32) memcpy(x, (const float *)in.values + at, 4 * (size_t)n);
    else if (in.format == BF16) for (int i = 0; i < n; i++) x[i] = from_bf16(halves[i]);
    else if (in.format == INT8) decode_blocks(in, at, n, x, 1);
    else decode_blocks(in, at, n, x, 0);
}

static inline void encode_blocks(Stored out, int64_t at, int n, const float *restrict x,
                                 const uint32_t *restrict noise, int is_signed) {
    float largest[TILE], factor[TILE];
    for (int block = 0; block < n; block += BLOCK) {
        int32_t bits = bits_of(MIN_SCALE); /* magnitudes compare as their bits do */
#pragma omp simd reduction(max : bits)
        for (int i = 0; i < BLOCK; i++) {
            int32_t magnitude = bits_of(x[block + i]) & 0x7FFFFFFF;
            bits = magnitude > bits ? magnitude : bits;
        }
        uint16_t scale = (bits + (noise[block] & 0xFFFF)) >> 16;
        out.scales[(at + block) / BLOCK] = scale;
        float to_level = top_level(is_signed) / from_bf16(scale);
#pragma omp simd
        for (int i = 0; i < BLOCK; i++) {
            largest[block + i] = float_of(bits);
            factor[block + i] = to_level;
        }
    }
    uint8_t *restrict codes = (uint8_t *)out.values + at;
    const int32_t top = is_signed ? 127 : 255;
    for (int i = 0; i < n; i++) {
        float magnitude = fabsf(x[i]), level = magnitude * factor[i];
        int32_t code = (int32_t)(is_signed ? sqrtf(level) : sqrtf(sqrtf(level)));
        float low = expand(code, is_signed), high = expand(code + 1, is_signed);
        float uniform = ((float)(int32_t)(noise[i] >> 16) + 0.5f) * 0x1p-16f;
        code += level - low > uniform * (high - low);
        code = (code < top) & (magnitude < largest[i]) ? code : top;
        codes[i] = is_signed ? (x[i] < 0 ? -code : code) : code | ((code == 0) & (x[i] > 0));
    }
}

static void encode(Stored out, int64_t at, int n, const float *restrict x,
                   const uint32_t *restrict indices, uint32_t updates) {
    if (out.format == FP32) {
        memcpy((float *)out.values + at, x, 4 * (size_t)n);
        return;
    }
    uint32_t noise[TILE], seed = mix(updates * 0x9E3779B9u + out.key);
    for (int i = 0; i < n; i++) noise[i] = mix(indices[i] ^ seed);
    uint16_t *restrict halves = (uint16_t *)out.values + at;
    if (out.format == BF16)
        for (int i = 0; i < n; i++) halves[i] = (bits_of(x[i]) + (noise[i] >> 16)) >> 16;
    else if (out.format == INT8) encode_blocks(out, at, n, x, noise, 1);
    else encode_blocks(out, at, n, x, noise, 0);
}

static void apply_rule(Update u, const float *on_device, int states, int n, const float *restrict g,
                       float *restrict w, float *restrict m, float *restrict v) {
    const float grad_factor = on_device[0], first_factor = on_device[3], second_factor = on_device[4];
    if (u.rule == ADAMW)
        for (int i = 0; i < n; i++) {
            float grad = g[i] * grad_factor;
            m[i] += (grad - m[i]) * u.rest1;
            v[i] = v[i] * u.beta2 + grad * grad * u.rest2;
            float ratio = m[i] * first_factor / (sqrtf(v[i]) * second_factor + u.eps);
            w[i] -= (ratio + w[i] * u.weight_decay) * u.lr;
        }
    else if (u.rule == NESTEROV)
        for (int i = 0; i < n; i++) {
            float grad = g[i] * grad_factor;
            m[i] += (grad - m[i]) * u.rest1;
            w[i] = grad + (m[i] - grad) * u.beta1;
        }
    else if (states)
        for (int i = 0; i < n; i++) {
            m[i] = m[i] * u.beta1 + (g[i] * grad_factor + w[i] * u.weight_decay);
            w[i] -= m[i] * u.lr;
        }
    else
        for (int i = 0; i < n; i++) w[i] -= (g[i] * grad_factor + w[i] * u.weight_decay) * u.lr;
}

/* `tensors` are the gradient, the weight and the states. The last four numbers place the chunk. */
void update(Update u, const float *on_device, const Stored *tensors, int32_t states, int32_t threads,
            int64_t count, int64_t start, int64_t base, int64_t run, int64_t stride) {
    if (on_device[1] != 0) return;
#pragma omp parallel for num_threads(threads) if (count >= MIN_PARALLEL)
    for (int64_t at = 0; at < count; at += TILE) {
        const int n = count - at < TILE ? count - at : TILE;
        _Alignas(64) float x[4][TILE];
        _Alignas(64) uint32_t indices[TILE];
        for (int done = 0; done < n;) {
            const int64_t local = start + at + done, left = run - local % run;
            const uint32_t first = base + local / run * stride + local % run;
            const int length = left < n - done ? left : n - done;
            for (int i = 0; i < length; i++) indices[done + i] = first + i;
            done += length;
        }
        for (int t = 0; t < 2 + states; t++) decode(tensors[t], at, n, x[t]);
        apply_rule(u, on_device, states, n, x[0], x[1], x[2], x[3]);
        for (int t = 1; t < 2 + states; t++) encode(tensors[t], at, n, x[t], indices, on_device[2]);
    }
}
