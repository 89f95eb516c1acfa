/* The element loops. Included once for each instruction set, with NAMED and TARGET defined.
   The compiler vectorises them. */

#define COMBINE(name, type, expression) COMBINE_AS(name, type, UNALIGNED, expression)
#define UNALIGNED __attribute__((aligned(1), may_alias))
#define ALREADY_PACKED

#define COMBINE_AT(i, type, expression, copies)                                                \
    do {                                                                                       \
        type a = ((const Item *)left)[i], b = ((const Item *)right)[i];                        \
        type result = expression;                                                              \
        ((Item *)out)[i] = result;                                                             \
        if (copies)                                                                            \
            ((Item *)copy)[i] = result;                                                        \
    } while (0)

#define COMBINE_ALL(type, expression, copies)                                                  \
    INDEPENDENT for (int64_t i = 0; i < stripe; i++) {                                           \
        COMBINE_AT(i, type, expression, copies);                                               \
        COMBINE_AT(i + stripe, type, expression, copies);                                        \
    }                                                                                          \
    INDEPENDENT for (int64_t i = 2 * stripe; i < count; i++)                                     \
        COMBINE_AT(i, type, expression, copies);

#define COMBINE_AS(name, type, storage, expression)                                            \
    TARGET static void NAMED(name)(const char *left, const char *right, int64_t bytes,         \
                                   char *out, char *copy)                                      \
    {                                                                                          \
        typedef type Item storage;                                                             \
        int64_t count = bytes / sizeof(Item), stripe = stripe_bytes(bytes, 2) / sizeof(Item);      \
        if (copy) {                                                                            \
            COMBINE_ALL(type, expression, true)                                                \
        } else {                                                                               \
            COMBINE_ALL(type, expression, false)                                               \
        }                                                                                      \
    }

/* Signed integers share the unsigned sum and product, which wrap. */
#define INTEGER_LOOPS(bits)                                                                    \
    COMBINE(sum_##bits, uint##bits##_t, a + b)                                                 \
    COMBINE(prod_##bits, uint##bits##_t, 1u * a * b)                                           \
    COMBINE(max_int##bits, int##bits##_t, a > b ? a : b)                                       \
    COMBINE(min_int##bits, int##bits##_t, a < b ? a : b)                                       \
    COMBINE(max_uint##bits, uint##bits##_t, a > b ? a : b)                                     \
    COMBINE(min_uint##bits, uint##bits##_t, a < b ? a : b)

#define FLOAT_LOOPS(type)                                                                      \
    COMBINE(sum_##type, type, a + b)                                                           \
    COMBINE(prod_##type, type, a * b)                                                          \
    COMBINE(max_##type, type, (a > b) | (a != a) ? a : b)                                      \
    COMBINE(min_##type, type, (a < b) | (a != a) ? a : b)                                      \
    COMBINE_AS(prod_complex_##type, Complex_##type, ALREADY_PACKED,                            \
               ((Complex_##type){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}))       \
    TARGET static void NAMED(divide_##type)(char *data, int64_t bytes, int divisor)            \
    {                                                                                          \
        typedef type Item UNALIGNED;                                                           \
        for (int64_t i = 0; i < bytes / (int64_t)sizeof(Item); i++)                            \
            ((Item *)data)[i] /= (type)divisor;                                                \
    }

COMBINE(any, uint8_t, (a | b) != 0)
COMBINE(all, uint8_t, (a != 0) & (b != 0))
COMBINE(odd, uint8_t, (a != 0) ^ (b != 0))
COMBINE(bits_and, uint8_t, a & b)
COMBINE(bits_or, uint8_t, a | b)
COMBINE(bits_xor, uint8_t, a ^ b)
INTEGER_LOOPS(8)
INTEGER_LOOPS(16)
INTEGER_LOOPS(32)
INTEGER_LOOPS(64)
FLOAT_LOOPS(float)
FLOAT_LOOPS(double)
COMBINE(sum_bfloat16, uint32_t, sum_of_bfloat16_pairs(a, b))
#if defined(HAS_F16C)
COMBINE(sum_float16, __m128i,
        _mm256_cvtps_ph(_mm256_cvtph_ps(a) + _mm256_cvtph_ps(b), _MM_FROUND_TO_NEAREST_INT))
#endif

TARGET static void NAMED(widen_bfloat16)(const Half *from, int64_t count, float *to)
{
    for (int64_t i = 0; i < count; i++)
        to[i] = float_from_bits((uint32_t)from[i] << 16);
}

TARGET static void NAMED(narrow_bfloat16)(const float *from, int64_t count, Half *to)
{
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = bits_of_float(from[i]);
        uint32_t nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
        to[i] = (from[i] != from[i] ? bits | 0x400000 : nearest_even) >> 16;
    }
}

#define INTEGER_ROW(bits, sign)                                                                \
    {NAMED(sum_##bits), NAMED(max_##sign##bits), NAMED(min_##sign##bits), NAMED(prod_##bits),  \
     NULL, NAMED(bits_and), NAMED(bits_or), NAMED(bits_xor)}
#define FLOAT_ROW(type)                                                                        \
    {NAMED(sum_##type), NAMED(max_##type), NAMED(min_##type), NAMED(prod_##type), NAMED(sum_##type)}
#define COMPLEX_ROW(type)                                                                      \
    {NAMED(sum_##type), NULL, NULL, NAMED(prod_complex_##type), NAMED(sum_##type)}

static const Kernels NAMED(kernels) = {
    .combine = {
        [ELEMENT_BOOL] = {NAMED(any), NAMED(any), NAMED(all), NAMED(all), NULL, NAMED(all),
                          NAMED(any), NAMED(odd), NAMED(any), NAMED(all)},
        [ELEMENT_INT8] = INTEGER_ROW(8, int),
        [ELEMENT_INT16] = INTEGER_ROW(16, int),
        [ELEMENT_INT32] = INTEGER_ROW(32, int),
        [ELEMENT_INT64] = INTEGER_ROW(64, int),
        [ELEMENT_UINT8] = INTEGER_ROW(8, uint),
        [ELEMENT_UINT16] = INTEGER_ROW(16, uint),
        [ELEMENT_UINT32] = INTEGER_ROW(32, uint),
        [ELEMENT_UINT64] = INTEGER_ROW(64, uint),
        [ELEMENT_FLOAT16] = FLOAT_ROW(float),
        [ELEMENT_BFLOAT16] = FLOAT_ROW(float),
        [ELEMENT_FLOAT32] = FLOAT_ROW(float),
        [ELEMENT_FLOAT64] = FLOAT_ROW(double),
        [ELEMENT_COMPLEX64] = COMPLEX_ROW(float),
        [ELEMENT_COMPLEX128] = COMPLEX_ROW(double),
    },
    .divide_float = NAMED(divide_float),
    .divide_double = NAMED(divide_double),
    .copy = NAMED(copy),
    .float16 = FLOAT16_CONVERSION,
    .bfloat16 = {NAMED(widen_bfloat16), NAMED(narrow_bfloat16), NAMED(sum_bfloat16)},
};

#undef NAMED
#undef TARGET
#undef FLOAT16_CONVERSION
