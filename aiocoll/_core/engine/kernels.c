#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

/* An output is either one of the inputs exactly or apart from them. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define TILE_BYTES 4096 /* partial results stay in the first-level cache */

typedef uint16_t Half __attribute__((aligned(1), may_alias));
typedef struct __attribute__((packed, may_alias)) { float re, im; } Complex_float;
typedef struct __attribute__((packed, may_alias)) { double re, im; } Complex_double;

typedef void Combine(const char *left, const char *right, int64_t bytes, char *out, char *copy);
typedef void Divide(char *data, int64_t bytes, int divisor);

typedef struct {
    void (*widen)(const Half *from, int64_t count, float *to);
    void (*narrow)(const float *from, int64_t count, Half *to);
} Conversion;

typedef struct {
    Combine *combine[ELEMENT_KINDS][REDUCE_KINDS];
    Divide *divide_float, *divide_double;
    Conversion float16, bfloat16;
    void (*copy)(char *to, const char *from, int64_t bytes);
} Kernels;

/* A long run is cut into lanes that advance together: the processor fetches ahead in each, which
   keeps more lines on their way from memory or another core. One line is left out, so that the
   lanes of a round size do not compete for the same cache sets. */
static inline int64_t lane_bytes(int64_t bytes, int lanes)
{
    return bytes <= 2 * TILE_BYTES ? 0 : (bytes - CACHE_LINE) / lanes / CACHE_LINE * CACHE_LINE;
}

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static void widen_float16(const Half *from, int64_t count, float *to)
{
    for (int64_t i = 0; i < count; i++) {
        uint32_t sign = (uint32_t)(from[i] & 0x8000) << 16, rest = from[i] & 0x7fff;
        uint32_t magnitude = rest >= 0x7c00   ? rest << 13 | 0x7f800000
                             : rest >= 0x0400 ? (rest << 13) + ((127 - 15) << 23)
                                              : bits_of_float((float)rest * 0x1p-24f);
        to[i] = float_from_bits(sign | magnitude);
    }
}

static void narrow_float16(const float *from, int64_t count, Half *to)
{
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = bits_of_float(from[i]), rest = bits & 0x7fffffff, magnitude;
        if (rest > 0x7f800000)
            magnitude = 0x7e00 | (rest >> 13 & 0x3ff);
        else if (rest >= bits_of_float(65520.0f))
            magnitude = 0x7c00;
        else if (rest >= bits_of_float(0x1p-14f))
            magnitude = (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
        else /* beside 0.5 a float's last bit is worth 2^-24, so the addition does the rounding */
            magnitude = bits_of_float(float_from_bits(rest) + 0.5f) - bits_of_float(0.5f);
        to[i] = (bits >> 16 & 0x8000) | magnitude;
    }
}

static void copy_portable(char *to, const char *from, int64_t bytes) { memcpy(to, from, bytes); }

#define NAMED(name) name##_portable
#define TARGET
#define FLOAT16_CONVERSION {widen_float16, narrow_float16}
#include "kernel_loops.h"

#if defined(__x86_64__)
__attribute__((target("avx2,f16c")))
static void widen_float16_f16c(const Half *from, int64_t count, float *to)
{
    int64_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + i))));
    widen_float16(from + i, count - i, to + i);
}

__attribute__((target("avx2,f16c")))
static void narrow_float16_f16c(const float *from, int64_t count, Half *to)
{
    int64_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((void *)(to + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    narrow_float16(from + i, count - i, to + i);
}

__attribute__((target("avx2")))
static inline void copy_line(char *to, const char *from)
{
    _mm256_storeu_si256((void *)to, _mm256_loadu_si256((const void *)from));
    _mm256_storeu_si256((void *)(to + 32), _mm256_loadu_si256((const void *)(from + 32)));
    __asm__(""); /* or the compiler turns a loop of these back into memcpy */
}

/* At least two cache lines. The first and last may overlap their neighbours, so that all the
   stores between them are aligned. */
__attribute__((target("avx2")))
static void copy_avx2(char *to, const char *from, int64_t bytes)
{
    int64_t last = bytes - CACHE_LINE, second = CACHE_LINE - (uintptr_t)to % CACHE_LINE;
    int64_t lane = lane_bytes(bytes - second, 4);
    copy_line(to, from);
    for (int64_t at = second; at < second + lane; at += CACHE_LINE)
        for (int i = 0; i < 4; i++)
            copy_line(to + at + i * lane, from + at + i * lane);
    for (int64_t at = second + 4 * lane; at < last; at += CACHE_LINE)
        copy_line(to + at, from + at);
    copy_line(to + last, from + last);
}

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2")))
#define FLOAT16_CONVERSION {widen_float16_f16c, narrow_float16_f16c}
#include "kernel_loops.h"
#endif

static const Kernels *kernels = &kernels_portable;

const char *kernels_select(const char *name)
{
    struct {
        const char *name;
        bool available;
        const Kernels *kernels;
    } choices[] = {
#if defined(__x86_64__)
        /* Every processor with AVX2 has F16C. */
        {"avx2", __builtin_cpu_supports("avx2"), &kernels_avx2},
#endif
        {"portable", true, &kernels_portable},
    };
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++)
        if (choices[i].available && (!name || strcmp(name, choices[i].name) == 0)) {
            kernels = choices[i].kernels;
            return choices[i].name;
        }
    return NULL;
}

void copy_many_bytes(char *to, const char *from, int64_t bytes) { kernels->copy(to, from, bytes); }

bool reduction_defined(Element element, Reduction reduction)
{
    return kernels->combine[element][reduction] != NULL;
}

static void reduce_halves(const Conversion *conversion, Reduction reduction,
                          const char *const *inputs, int count, int64_t bytes, char *out)
{
    Combine *combine = kernels->combine[ELEMENT_FLOAT32][reduction];
    _Alignas(CACHE_LINE) float total[TILE_BYTES / 2], next[TILE_BYTES / 2];
    for (int64_t at = 0; at < bytes; at += TILE_BYTES) {
        int64_t items = smaller(TILE_BYTES, bytes - at) / 2;
        conversion->widen((const Half *)(inputs[0] + at), items, total);
        for (int i = 1; i < count; i++) {
            conversion->widen((const Half *)(inputs[i] + at), items, next);
            combine((char *)total, (char *)next, items * 4, (char *)total, NULL);
        }
        if (reduction == REDUCE_AVG)
            kernels->divide_float((char *)total, items * 4, count);
        conversion->narrow(total, items, (Half *)(out + at));
    }
}

static void reduce_tiles(Element element, Reduction reduction, const char *const *inputs,
                         int count, int64_t bytes, char *out)
{
    Combine *combine = kernels->combine[element][reduction];
    bool single = element == ELEMENT_FLOAT32 || element == ELEMENT_COMPLEX64;
    _Alignas(CACHE_LINE) char partial[TILE_BYTES];
    for (int64_t at = 0; at < bytes; at += TILE_BYTES) {
        int64_t length = smaller(TILE_BYTES, bytes - at);
        for (int i = 1; i < count; i++)
            combine(i == 1 ? inputs[0] + at : partial, inputs[i] + at, length,
                    i == count - 1 ? out + at : partial, NULL);
        if (reduction == REDUCE_AVG)
            (single ? kernels->divide_float : kernels->divide_double)(out + at, length, count);
    }
}

static void combine_two(Combine *combine, const char *const *inputs, int64_t bytes, char *out,
                        char *copy)
{
    /* A short run first, of whole elements, so that no later store straddles two cache lines. */
    bool can_align = bytes > TILE_BYTES && (uintptr_t)out % 16 == 0;
    int64_t head = can_align ? -(uintptr_t)out % CACHE_LINE : 0;
    if (head)
        combine(inputs[0], inputs[1], head, out, copy);
    combine(inputs[0] + head, inputs[1] + head, bytes - head, out + head,
            copy ? copy + head : NULL);
}

void reduce(Element element, Reduction reduction, const char *const *inputs, int count,
            int64_t bytes, char *out, char *copy)
{
    if (count == 1) {
        if (out != inputs[0])
            copy_bytes(out, inputs[0], bytes);
    } else if (element == ELEMENT_FLOAT16 || element == ELEMENT_BFLOAT16) {
        reduce_halves(element == ELEMENT_FLOAT16 ? &kernels->float16 : &kernels->bfloat16,
                      reduction, inputs, count, bytes, out);
    } else if (count == 2 && reduction != REDUCE_AVG) {
        combine_two(kernels->combine[element][reduction], inputs, bytes, out, copy);
        return;
    } else {
        reduce_tiles(element, reduction, inputs, count, bytes, out);
    }
    if (copy)
        copy_bytes(copy, out, bytes);
}
