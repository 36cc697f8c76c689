/* Rounding groups of weights, at the edges that random checkpoints do not reach. */
#include "kernels/kernels.h"
#include "weights/finite.h"
#include "weights/quantizer.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>
#include <math.h>

enum { GROUP = LT_MIN_GROUP };
static const lt_dtype TYPES[] = {LT_INT8, LT_INT4};

static void round_trip(const float *values, lt_dtype dtype, float *rounded) {
    uint8_t codes[GROUP];
    float scale = lt_from_bf16(lt_quantize_group(values, GROUP, dtype, codes));
    for (int i = 0; i < GROUP; i++) {
        assert_true(lt_load_code(codes, dtype, i) >= -127);
        rounded[i] = scale * lt_load_code(codes, dtype, i);
    }
}

/* Bell-shaped, with a variance of 3 * size^2. */
static void draw(uint64_t seed, float size, float *values) {
    for (uint64_t i = 0; i < GROUP; i++) {
        values[i] = 0;
        for (uint64_t term = 0; term < 3; term++)
            values[i] += size * lt_random_element(seed * GROUP, i * 3 + term);
    }
}

static void errors_are_small_at_every_size(void **state) {
    (void)state;
    for (size_t t = 0; t < LT_COUNT(TYPES); t++)
        for (int exponent = -90; exponent <= 120; exponent++) {
            float values[GROUP], rounded[GROUP], largest = 0;
            draw((uint64_t)exponent, ldexpf(1, exponent), values);
            round_trip(values, TYPES[t], rounded);
            for (int i = 0; i < GROUP; i++)
                largest = fmaxf(largest, fabsf(values[i]));
            for (int i = 0; i < GROUP; i++)
                assert_true(fabsf(rounded[i] - values[i]) <= largest / (TYPES[t] == LT_INT8 ? 250 : 4));
        }
}

static void zeros_and_subnormals_become_zero(void **state) {
    (void)state;
    for (size_t t = 0; t < 2 * LT_COUNT(TYPES); t++) {
        float values[GROUP], rounded[GROUP];
        draw(t, t / 2 ? 0x1p-130f : 0, values);
        round_trip(values, TYPES[t % 2], rounded);
        for (int i = 0; i < GROUP; i++)
            assert_true(rounded[i] == 0);
    }
}

static void a_value_that_is_not_finite_stays_so(void **state) {
    (void)state;
    const float faults[] = {NAN, INFINITY, -INFINITY};
    for (size_t t = 0; t < LT_COUNT(TYPES); t++)
        for (int at = 0; at < GROUP; at++) {
            float values[GROUP], rounded[GROUP];
            draw(t, 1, values);
            values[at] = faults[at % 3];
            round_trip(values, TYPES[t], rounded);
            assert_false(isfinite(rounded[at]));
        }
}

static void least_squares_beat_scaling_by_the_extreme(void **state) {
    (void)state;
    float fitted = 0, plain = 0;
    for (uint64_t seed = 0; seed < 1000; seed++) {
        float values[GROUP], rounded[GROUP], scale = 0;
        draw(seed, 1, values);
        round_trip(values, LT_INT4, rounded);
        for (int i = 0; i < GROUP; i++)
            scale = fabsf(values[i] / -8) > fabsf(scale) ? values[i] / -8 : scale;
        for (int i = 0; i < GROUP; i++) {
            fitted += powf(rounded[i] - values[i], 2);
            plain += powf(scale * fminf(roundf(values[i] / scale), 7) - values[i], 2);
        }
    }
    assert_true(fitted < 0.92f * plain);
}

/* Every value of an element's top 16 bits, in an array whose other bytes are those of NaN. */
static void exactly_nan_and_infinity_are_not_finite(void **state) {
    (void)state;
    enum { COUNT = 150 };
    static const struct {
        lt_dtype dtype;
        int non_finite;
    } types[] = {{LT_E4M3, 2},   {LT_E4M3_CODE, 2}, {LT_E8M0, 1}, {LT_BF16, 256},
                 {LT_F16, 2048}, {LT_F32, 256},     {LT_INT8, 0}, {LT_E2M1, 0}};
    for (size_t t = 0; t < LT_COUNT(types); t++) {
        lt_dtype dtype = types[t].dtype;
        size_t size = lt_dtype_bytes(dtype), top = LT_MIN(size, sizeof(uint16_t));
        int found = 0;
        for (uint32_t bits = 0; bits < 1u << 8 * top; bits++) {
            uint8_t array[(COUNT + 2) * sizeof(float)], *data = array + 1;
            uint8_t *element = data + bits % COUNT * size;
            memset(array, 0xff, sizeof array);
            memset(data, 0x3c, COUNT * size);
            memcpy(element + size - top, &bits, top);
            bool finite = lt_all_finite(data, dtype, COUNT);
            assert_int_equal(finite, isfinite(lt_load(element, dtype, 0)) != 0);
            found += !finite;
        }
        assert_int_equal(found, types[t].non_finite);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(errors_are_small_at_every_size),
        cmocka_unit_test(zeros_and_subnormals_become_zero),
        cmocka_unit_test(a_value_that_is_not_finite_stays_so),
        cmocka_unit_test(least_squares_beat_scaling_by_the_extreme),
        cmocka_unit_test(exactly_nan_and_infinity_are_not_finite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
