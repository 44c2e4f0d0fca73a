// c = a @ b.T on the T4's tensor cores. Every layout comes from CuTe. To make cute_sm75_matmul.ptx, with no GPU:
//   pip install --no-deps --target cutlass nvidia-cutlass==4.2.0.0
//   nvcc -ptx -arch=sm_75 -std=c++17 --expt-relaxed-constexpr -I cutlass/cutlass_library/source/include \
//       cute_sm75.cu -o - | grep . > cute_sm75_matmul.ptx
#include <cute/tensor.hpp>

using namespace cute;

// One warp. a: [32, 32], b: [16, 32] and c: [32, 16], all row-major.
extern "C" __global__ void cute_sm75_matmul(float* c, const half_t* a, const half_t* b) {
    __shared__ __align__(16) half_t a_shared[32 * 32], b_shared[16 * 32];
#pragma unroll 1
    for (int index = threadIdx.x; index < 32 * 32; index += 32) {
        a_shared[index] = a[index];
        if (index < 16 * 32) b_shared[index] = b[index];
    }
    __syncthreads();
    Tensor a_tile = make_tensor(make_smem_ptr(a_shared), Shape<_32, _32>{}, LayoutRight{});
    Tensor b_tile = make_tensor(make_smem_ptr(b_shared), Shape<_16, _32>{}, LayoutRight{});
    Tensor c_tile = make_tensor(make_gmem_ptr(c), Shape<_32, _16>{}, LayoutRight{});

    auto mma = make_tiled_mma(SM75_16x8x8_F32F16F16F32_TN{});
    auto lane = mma.get_slice(threadIdx.x);
    Tensor a_fragment = lane.partition_fragment_A(a_tile);
    Tensor b_fragment = lane.partition_fragment_B(b_tile);
    Tensor c_fragment = lane.partition_fragment_C(c_tile);

    // a comes by ldmatrix and b by plain loads, so that a mistake in one cannot cancel one in the other.
    auto load = make_tiled_copy_A(Copy_Atom<SM75_U32x2_LDSM_N, half_t>{}, mma);
    auto loader = load.get_slice(threadIdx.x);
    Tensor a_target = loader.retile_D(a_fragment);
    copy(load, loader.partition_S(a_tile), a_target);
    copy(lane.partition_B(b_tile), b_fragment);

    clear(c_fragment);
    gemm(mma, a_fragment, b_fragment, c_fragment);
    copy(c_fragment, lane.partition_C(c_tile));
}
