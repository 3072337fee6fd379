// NCCL's reductions. Min and Max drop a NaN, and an average scales each operand before it is added.

#include <math.h>
#include <nccl.h>
#include <stdint.h>
#include <string.h>

static size_t size_of(ncclDataType_t type) {
  static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  REQUIRE(type <= ncclBfloat16, "the type must be one of NCCL's");
  return sizes[type];
}

static double from_bf16(uint16_t bits) {
  float value;
  return memcpy(&value, &(uint32_t){(uint32_t)bits << 16}, 4), value;
}

static uint16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define FOLD(T, W, load, store, least, greatest)                                   \
  for (size_t at = 0; at < count; at++) {                                          \
    W total = 0;                                                                   \
    for (int rank = 0; rank < ranks; rank++) {                                     \
      W value = load(((const T *)all)[rank * count + at]);                         \
      if (op == ncclAvg && is_float) value = load(store(value / ranks));           \
      total = rank == 0        ? value                                             \
              : op == ncclProd ? total * value                                     \
              : op == ncclMin  ? least(total, value)                               \
              : op == ncclMax  ? greatest(total, value)                            \
                               : total + value;                                    \
      total = load(store(total));                                                  \
    }                                                                              \
    ((T *)output)[at] = store(op == ncclAvg && !is_float ? total / ranks : total); \
  }                                                                                \
  break
#define LEAST(a, b) (a < b ? a : b)
#define GREATEST(a, b) (a > b ? a : b)
#define INTEGERS(T) FOLD(T, __int128, , (T), LEAST, GREATEST)
#define FLOATS(T) FOLD(T, double, , (T), fmin, fmax)

// `all` holds `count` elements of each rank.
static void reduce(void *output, const void *all, size_t count, int ranks, ncclDataType_t type,
                   ncclRedOp_t op) {
  bool is_float = type >= ncclFloat16;
  switch (type) {
    case ncclInt8: INTEGERS(int8_t);
    case ncclUint8: INTEGERS(uint8_t);
    case ncclInt32: INTEGERS(int32_t);
    case ncclUint32: INTEGERS(uint32_t);
    case ncclInt64: INTEGERS(int64_t);
    case ncclUint64: INTEGERS(uint64_t);
    case ncclFloat16: FLOATS(_Float16);
    case ncclFloat32: FLOATS(float);
    case ncclFloat64: FLOATS(double);
    default: FOLD(uint16_t, double, from_bf16, to_bf16, fmin, fmax);
  }
}
