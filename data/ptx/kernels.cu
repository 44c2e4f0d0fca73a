// Kernels for the emulator's tests, in ordinary CUDA C++. make_fixtures.py compiles one at a time.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <stdio.h>

namespace cg = cooperative_groups;

#ifdef ROW_SOFTMAX
// A block a row, reduced through tiles of 16 lanes and dynamic shared memory.
extern "C" __global__ void row_softmax(float* y, const float* x, int columns) {
    extern __shared__ float partial[];
    auto tile = cg::tiled_partition<16>(cg::this_thread_block());
    x += (size_t)blockIdx.x * columns;
    y += (size_t)blockIdx.x * columns;
    float sum = 0;
    for (int column = threadIdx.x; column < columns; column += blockDim.x) sum += expf(x[column]);
    sum = cg::reduce(tile, sum, cg::plus<float>());
    if (tile.thread_rank() == 0) partial[tile.meta_group_rank()] = sum;
    __syncthreads();
    float total = 0;
    for (int index = 0; index < blockDim.x / 16; ++index) total += partial[index];
    for (int column = threadIdx.x; column < columns; column += blockDim.x) y[column] = expf(x[column]) / total;
}
#endif

#ifdef HALF_PAIRS
// Packed 16-bit arithmetic on data that arrives by cp.async.
extern "C" __global__ void half_pairs(__half2* squares, __nv_bfloat162* doubles, const __half2* x) {
    __shared__ __half2 staged[64];
    __pipeline_memcpy_async(&staged[threadIdx.x], &x[threadIdx.x], sizeof(__half2));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    __half2 pair = staged[63 - threadIdx.x];
    squares[threadIdx.x] = __hfma2(pair, pair, __lowhigh2highlow(pair));
    __nv_bfloat162 rounded = __float22bfloat162_rn(__half22float2(pair));
    doubles[threadIdx.x] = __hadd2(rounded, rounded);
}
#endif

#ifdef CALLS
// A call that is not inlined, with a struct, a local array, constant memory, a switch and printf.
struct Range { int low; short high; double mean; };
__constant__ int weights[4] = {2, 3, 5, 7};

__noinline__ __device__ Range summarize(const int* values, int count) {
    Range range = {values[0], (short)values[0], 0};
    for (int index = 0; index < count; ++index) {
        range.low = min(range.low, values[index]);
        range.high = max((int)range.high, values[index]);
        range.mean += values[index] / (double)count;
    }
    return range;
}

extern "C" __global__ void calls(double* out, const int* x) {
    int values[8], count = threadIdx.x % 8 + 1;
    for (int index = 0; index < count; ++index) values[index] = x[threadIdx.x + index] * weights[index % 4];
    Range range = summarize(values, count);
    switch (threadIdx.x % 3) {
        case 0: out[threadIdx.x] = range.low; break;
        case 1: out[threadIdx.x] = range.high; break;
        default: out[threadIdx.x] = range.mean;
    }
    if (threadIdx.x == 9) printf("%s %03d: %.1f\n", "thread", threadIdx.x, 0.25f * count);
}
#endif

#ifdef LAST_BLOCK_SUM
// The programming guide's pattern for __threadfence: the last block to finish adds up the others' results.
__device__ unsigned finished = 0;

extern "C" __global__ void last_block_sum(long long* total, long long* sums, const int* x) {
    __shared__ unsigned long long sum;
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    atomicAdd(&sum, (long long)x[blockIdx.x * blockDim.x + threadIdx.x]);
    __syncthreads();
    if (threadIdx.x != 0) return;
    sums[blockIdx.x] = sum;
    __threadfence();
    if (atomicInc(&finished, gridDim.x - 1) != gridDim.x - 1) return;
    *total = 0;
    for (int block = 0; block < gridDim.x; ++block) *total += ((volatile long long*)sums)[block];
}
#endif
