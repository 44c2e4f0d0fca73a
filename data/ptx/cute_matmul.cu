// A warp-specialised product for Hopper, in which CuTe chooses every layout, descriptor and fragment.
//
// c[m, n] = sum over k of a[m, k] b[n, k]. Warpgroup 0 loads a ring of stages by TMA; warpgroups 1 and 2 each
// multiply 64 rows, and store them through stmatrix and TMA. make_fixtures.py defines:
//   ELEMENT, SUM       the types of a and b, and of the sums; c is float16
//   A_MAJOR, B_MAJOR   K or MN: the axis that is contiguous in memory
//   C_MAJOR            K if c's rows are contiguous, MN if its columns are
//   ATOM               INTER, SW32, SW64 or SW128
//   TILE_N
//   A_IN_REGISTERS, A_SIGN, B_SIGN

#include <cute/tensor.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/pipeline/sm90_pipeline.hpp>

using namespace cute;
using GMMA::Major;

#define JOIN(a, b, c) a##b##c
#define LAYOUT_ATOM(name) JOIN(GMMA::Layout_, name, _Atom)

constexpr int STAGES = 3, CONSUMERS = 256;
constexpr Major a_major = Major::A_MAJOR, b_major = Major::B_MAJOR, c_major = Major::C_MAJOR;
using M = _128;
using N = Int<TILE_N>;
using K = Int<128 / sizeof(ELEMENT)>;

template <class T, Major major, class Shape>
CUTE_HOST_DEVICE constexpr auto shared_layout(Shape shape) {
  using Order = conditional_t<major == Major::K, Step<_1, _2, _3>, Step<_2, _1, _3>>;
  return tile_to_shape(LAYOUT_ATOM(ATOM)<T, major>{}, shape, Order{});
}

using LayoutA = decltype(shared_layout<ELEMENT, a_major>(Shape<M, K, Int<STAGES>>{}));
using LayoutB = decltype(shared_layout<ELEMENT, b_major>(Shape<N, K, Int<STAGES>>{}));
using LayoutC = decltype(shared_layout<half_t, c_major>(Shape<M, N, _1>{}));

// Only the types are wanted: the tests supply the tensor maps, which are all that these objects hold.
template <class Copy, class T, Major major, class Layout>
auto tma_atom(Layout layout) {
  using Strides = conditional_t<major == Major::K, Stride<int, _1>, Stride<_1, int>>;
  auto matrix = make_tensor(make_gmem_ptr<T>(nullptr), make_shape(1, 1), Strides{});
  return make_tma_atom(Copy{}, matrix, layout(_, _, 0), make_shape(size<0>(layout), size<1>(layout)));
}

using TmaA = decltype(tma_atom<SM90_TMA_LOAD, ELEMENT, a_major>(LayoutA{}));
using TmaB = decltype(tma_atom<SM90_TMA_LOAD, ELEMENT, b_major>(LayoutB{}));
using TmaC = decltype(tma_atom<SM90_TMA_STORE, half_t, c_major>(LayoutC{}));

template <class Tma>
CUTE_DEVICE const Tma& as_atom(const TmaDescriptor& map) {
  return reinterpret_cast<const Tma&>(map);
}

constexpr auto a_sign = GMMA::ScaleIn::A_SIGN, b_sign = GMMA::ScaleIn::B_SIGN;
#if A_IN_REGISTERS
using Wgmma = decltype(GMMA::rs_op_selector<ELEMENT, ELEMENT, SUM, Shape<M, N, K>, Major::K, b_major, a_sign, b_sign>());
#else
using Wgmma = decltype(GMMA::ss_op_selector<ELEMENT, ELEMENT, SUM, Shape<M, N, K>, a_major, b_major, a_sign, b_sign>());
#endif

struct Storage {
  alignas(1024) ArrayEngine<ELEMENT, cosize_v<LayoutA>> a;
  alignas(1024) ArrayEngine<ELEMENT, cosize_v<LayoutB>> b;
  alignas(1024) ArrayEngine<half_t, cosize_v<LayoutC>> c;
  cutlass::arch::ClusterTransactionBarrier full[STAGES];
  cutlass::arch::ClusterBarrier empty[STAGES];
};

extern "C" __global__ void __launch_bounds__(384, 1) cute_matmul(
    const __grid_constant__ TmaDescriptor c_map, const __grid_constant__ TmaDescriptor a_map,
    const __grid_constant__ TmaDescriptor b_map, int rows, int columns, int depth) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  auto &tma_a = as_atom<TmaA>(a_map);
  auto &tma_b = as_atom<TmaB>(b_map);
  auto &tma_c = as_atom<TmaC>(c_map);
  Tensor a = make_tensor(make_smem_ptr(shared.a.begin()), LayoutA{});
  Tensor b = make_tensor(make_smem_ptr(shared.b.begin()), LayoutB{});
  Tensor c = make_tensor(make_smem_ptr(shared.c.begin()), LayoutC{})(_, _, 0);
  const int steps = ceil_div(depth, K{}), warp = cutlass::canonical_warp_idx_sync();

  if (warp == 0 && elect_one_sync()) {
    prefetch_tma_descriptor(&a_map);
    for (int stage = 0; stage < STAGES; ++stage) {
      shared.full[stage].init(1);
      shared.empty[stage].init(CONSUMERS);
    }
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0 && elect_one_sync()) {
      Tensor a_tiles = local_tile(tma_a.get_tma_tensor(make_shape(rows, depth)), Shape<M, K>{}, make_coord(blockIdx.x, _));
      Tensor b_tiles = local_tile(tma_b.get_tma_tensor(make_shape(columns, depth)), Shape<N, K>{}, make_coord(blockIdx.y, _));
      auto [a_from, a_to] = tma_partition(tma_a, group_modes<0, 2>(a), group_modes<0, 2>(a_tiles));
      auto [b_from, b_to] = tma_partition(tma_b, group_modes<0, 2>(b), group_modes<0, 2>(b_tiles));
      cutlass::PipelineState<STAGES> ring(0, 1, 0);
      CUTE_NO_UNROLL
      for (int step = 0; step < steps; ++step, ++ring) {
        auto& full = shared.full[ring.index()];
        shared.empty[ring.index()].wait(ring.phase());
        full.arrive_and_expect_tx((M{} + N{}) * K{} * sizeof(ELEMENT));
        copy(tma_a.with(reinterpret_cast<uint64_t&>(full)), a_from(_, step), a_to(_, ring.index()));
        copy(tma_b.with(reinterpret_cast<uint64_t&>(full)), b_from(_, step), b_to(_, ring.index()));
      }
    }
    return;
  }

  cutlass::arch::warpgroup_reg_alloc<232>();
  const int thread = threadIdx.x - 128;
  TiledMMA mma = make_tiled_mma(Wgmma{}, Layout<Shape<_2, _1, _1>>{});
  ThrMMA mine = mma.get_slice(thread);
  Tensor sums = partition_fragment_C(mma, Shape<M, N>{});
  Tensor b_operand = mine.make_fragment_B(mine.partition_B(b));
#if A_IN_REGISTERS
  Tensor a_source = mine.partition_A(as_position_independent_swizzle_tensor(a));
  Tensor a_operand = mine.partition_fragment_A(a(_, _, 0));
#else
  Tensor a_stages = mine.make_fragment_A(mine.partition_A(a));
#endif
  cutlass::PipelineState<STAGES> ring, released;
  mma.accumulate_ = GMMA::ScaleOut::Zero;
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; ++step, ++ring) {
    shared.full[ring.index()].wait(ring.phase());
#if A_IN_REGISTERS
    warpgroup_wait<0>();
    copy(a_source(_, _, _, ring.index()), a_operand);
    warpgroup_fence_operand(a_operand);
#else
    Tensor a_operand = a_stages(_, _, _, ring.index());
#endif
    warpgroup_fence_operand(sums);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int k = 0; k < size<2>(b_operand); ++k) {
      gemm(mma, a_operand(_, _, k), b_operand(_, _, k, ring.index()), sums);
      mma.accumulate_ = GMMA::ScaleOut::One;
    }
    warpgroup_commit_batch();
    warpgroup_wait<1>();
    warpgroup_fence_operand(sums);
    if (step > 0) {
      shared.empty[released.index()].arrive();
      ++released;
    }
  }
  warpgroup_wait<0>();
  warpgroup_fence_operand(sums);

  using StoreRows = conditional_t<TILE_N % 16 == 0, SM90_U32x4_STSM_N, SM90_U32x2_STSM_N>;
  auto store = make_tiled_copy_C(Copy_Atom<conditional_t<c_major == Major::K, StoreRows, SM90_U16x8_STSM_T>, half_t>{}, mma);
  Tensor halves = make_tensor<half_t>(shape(sums));
  CUTE_UNROLL
  for (int i = 0; i < size(sums); ++i) halves(i) = half_t(sums(i));
  auto my_store = store.get_slice(thread);
  copy(store, my_store.retile_S(halves), my_store.partition_D(as_position_independent_swizzle_tensor(c)));
  tma_store_fence();
  cutlass::arch::NamedBarrier::sync(CONSUMERS, 0);
  if (thread == 0) {
    Tensor c_tile = local_tile(tma_c.get_tma_tensor(make_shape(rows, columns)), Shape<M, N>{}, make_coord(blockIdx.x, blockIdx.y));
    auto [c_to, c_from] = tma_partition(tma_c, group_modes<0, 2>(c), group_modes<0, 2>(c_tile));
    copy(tma_c, c_from, c_to);
    tma_store_arrive();
    tma_store_wait<0>();
  }
}
