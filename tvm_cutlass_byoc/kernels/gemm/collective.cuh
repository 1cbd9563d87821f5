// CUTLASS's own dense GEMM, from its CollectiveBuilder, with one of our trees as the epilogue's
// visitor. It multiplies by wgmma on Hopper, and by tcgen05 on sm 100 and 103.
#pragma once

// Without this, Blackwell's kernel never waits for the one before it.
#define CUTLASS_ENABLE_GDC_FOR_SM100

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>

#include "kernels/gemm/moments.cuh"

namespace tvm_cutlass {

// CUTLASS loads source `kStagedSource` as its C, by TMA. The tree reads the others from memory.
template <class Config, class Tree>
struct TreeVisitor {
  using Evaluate = Evaluator<Tree>;
  using Element = typename Evaluate::template Output<0>::Element;
  struct SharedStorage {};
  struct Arguments {
    Operand operands[Config::kOperands];
  };
  using Params = Arguments;

  template <class Shape>
  static Params to_underlying_arguments(Shape const&, Arguments const& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static bool can_implement(Shape const&, Arguments const& arguments) {
    return Evaluate::allows(arguments.operands, 2);
  }
  template <class... Ignored>
  static size_t get_workspace_size(Ignored const&...) {
    return 0;
  }
  template <class... Ignored>
  static cutlass::Status initialize_workspace(Ignored const&...) {
    return cutlass::Status::kSuccess;
  }

  Operand const* operands;

  CUTLASS_HOST_DEVICE TreeVisitor(Params const& params, SharedStorage const&)
      : operands(params.operands) {}
  __device__ bool is_C_load_needed() const { return Config::kStagedSource >= 0; }
  __device__ bool is_producer_load_needed() const { return is_C_load_needed(); }

  template <class Args>
  __device__ auto get_producer_load_callbacks(Args const&) {
    return cutlass::epilogue::fusion::EmptyProducerLoadCallbacks{};
  }

  template <class Args>
  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    Operand const* operands;
    Args args;

    // On both kinds of GPU, a fragment is pairs of neighbouring columns.
    template <int Size>
    __device__ auto visit(cutlass::Array<float, Size> const& sums, int fragment, int down,
                          int across) {
      int const m = cute::get<0>(args.problem_shape_mnkl),
                n = cute::get<1>(args.problem_shape_mnkl);
      cutlass::Array<Element, Size> results;
#pragma unroll
      for (int i = 0; i < Size; i += 2) {
        int const index = fragment * Size + i;
        // A place counts from the thread's first, and the residue from there to the far corner.
        auto const place = args.tCcD(cute::_, cute::_, cute::_, down, across)(index);
        int const row = m - cute::get<0>(args.residue_tCcD) + cute::get<0>(place);
        int const column = n - cute::get<1>(args.residue_tCcD) + cute::get<1>(place);
        auto const loaded = Evaluate::map_sources([&](auto source) {
          using Source = decltype(source);
          if constexpr (Source::kNumber == Config::kStagedSource) {
            return Pack<Element, 2>{args.tCrC(index), args.tCrC(index + 1)};
          } else {
            return Source::template load<2>(operands, {0, 0, min(row, m - 1), min(column, n - 2)});
          }
        });
        auto const pair =
            convert<Element>(get<0>(Evaluate::apply(Pack<float, 2>{sums[i], sums[i + 1]}, loaded)));
        results[i] = pair[0], results[i + 1] = pair[1];
      }
      return results;
    }
  };

  template <bool, class Args>
  __device__ auto get_consumer_store_callbacks(Args const& args) {
    grid_dependency_wait();  // CUTLASS waits only in the warps that load.
    return Callbacks<Args>{{}, operands, args};
  }
};

template <class Config, class Tree>
struct CollectiveGemm {
  using Visitor = TreeVisitor<Config, Tree>;
  using A = typename Config::A;
  using B = typename Config::B;
  using D = typename Visitor::Element;
  using C = std::conditional_t<(Config::kStagedSource >= 0), D, void>;
  using RowMajor = cutlass::layout::RowMajor;
  static constexpr int kVector = 16 / sizeof(A), kResultVector = 16 / sizeof(D);
  static constexpr bool kIsHopper = TVM_CUTLASS_SM == 90;

  using Arch = std::conditional_t<kIsHopper, cutlass::arch::Sm90, cutlass::arch::Sm100>;
  using Cores = cutlass::arch::OpClassTensorOp;
  // Two of Blackwell's blocks multiply one tile together, where Hopper's only share B.
  using Tile = cute::Shape<cute::Int<128 * (kIsHopper ? 1 : Config::kClusterM)>,
                           cute::Int<Config::kTileN>, cute::Int<8 * kVector>>;
  using Cluster = cute::Shape<cute::Int<Config::kClusterM>, cute::_1, cute::_1>;
  // With more columns at a time, a tree's sources would spill on Blackwell.
  using EpilogueTile = cute::Shape<cute::_128, cute::_32>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, Cores, Tile, Cluster, EpilogueTile, float, float, C, RowMajor, kResultVector, D,
      RowMajor, kResultVector, typename Config::EpilogueSchedule, Visitor>::CollectiveOp;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, Cores, A, RowMajor, kVector, B, cutlass::layout::ColumnMajor, kVector, float, Tile,
      Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Config::Schedule>::CollectiveOp;
  using Device = cutlass::gemm::device::GemmUniversalAdapter<
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop, Epilogue>>;

  static cudaError_t launch(Call const& call) {
    Problem const problem(call);
    Operand const &a = call.operands[kA], &b = call.operands[kB];
    Operand const& d = call.operands[Visitor::Evaluate::template Output<0>::kNumber];
    Operand const& c = Config::kStagedSource >= 0 ? call.operands[Config::kStagedSource] : d;
    int device, generation, multiprocessors;
    TVM_CUTLASS_TRY(cudaGetDevice(&device));
    TVM_CUTLASS_TRY(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device));
    TVM_CUTLASS_TRY(
        cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
    if (generation != TVM_CUTLASS_SM / 10 || problem.batch != 1 || !takes<A>(a) || !takes<B>(b) ||
        !takes<D>(c) || !takes<D>(d))
      return kDeclined;

    typename Device::Arguments arguments{
        cutlass::gemm::GemmUniversalMode::kGemm,
        {problem.m, problem.n, problem.k, 1},
        {static_cast<A const*>(a.data), strides(a), static_cast<B const*>(b.data), strides(b)},
        {{}, static_cast<C const*>(c.data), strides(c), static_cast<D*>(d.data), strides(d)},
        {device, multiprocessors}};
    std::copy_n(call.operands, Config::kOperands, arguments.epilogue.thread.operands);
    arguments.scheduler.max_swizzle_size = 8;
    if (Device::can_implement(arguments) != cutlass::Status::kSuccess ||
        Device::get_workspace_size(arguments) > 0)
      return kDeclined;
    TVM_CUTLASS_TRY(launch_moments<Config>(call));
    cutlass::Status const status =
        Device().run(arguments, nullptr, call.stream, nullptr, /*launch_with_pdl=*/true);
    return status == cutlass::Status::kSuccess ? cudaSuccess : kDeclined;
  }

 private:
  static auto strides(Operand const& matrix) {
    int64_t const pitch = matrix.size[kRow] > 1 ? matrix.stride[kRow] : matrix.size[kColumn];
    return cute::make_stride(pitch, cute::_1{}, int64_t(0));
  }

  template <class T>
  static bool takes(Operand const& matrix) {
    int64_t const bytes = matrix.size[kRow] * matrix.size[kColumn] * sizeof(T);
    return bytes >= Config::kLeastBytes && is_aligned(matrix, kColumn, sizeof(T), 16);
  }
};

}  // namespace tvm_cutlass
