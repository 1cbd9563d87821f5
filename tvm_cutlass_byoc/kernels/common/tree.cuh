// Runs a generated elementwise tree on a few neighbouring columns. A tree looks like this:
//
//   struct Epilogue {
//     using Sources = List<PerColumn<half_t, 2>>;  // Element type, and number of the operand.
//     using Outputs = List<Full<half_t, 3>>;
//     __device__ static auto apply(float anchor, float bias) { return make_tuple(anchor + bias); }
//   };
#pragma once

#include <cuda/std/tuple>
#include <utility>

#include "kernels/common/accumulator.cuh"
#include "kernels/common/call.h"
#include "kernels/common/math.cuh"
#include "kernels/common/numeric.cuh"

namespace tvm_cutlass {

using cuda::std::get;
using cuda::std::make_tuple;

template <class... Types>
struct List {};

struct Position {
  int outer, inner, row, column;
};

__device__ inline Position moved(Position at, int rows, int columns) {
  return {at.outer, at.inner, at.row + rows, at.column + columns};
}

template <class T>
__device__ T* row_start(Operand const& operand, Position at) {
  return static_cast<T*>(operand.data) + at.outer * operand.stride[kOuter] +
         at.inner * operand.stride[kInner] + at.row * operand.stride[kRow];
}

enum class Kind { kPerColumn, kPerRow, kFull, kStrided, kGathered };

// A tensor whose columns are adjacent.
template <class T, int Number, Kind K>
struct Contiguous {
  using Element = T;
  static constexpr int kNumber = Number;
  static constexpr Kind kKind = K;

  static bool allows(Operand const* operands, int columns) {
    return is_aligned(operands[Number], kColumn, sizeof(T), std::min<int>(columns * sizeof(T), 16));
  }
  template <int N>
  __device__ static Pack<T, N> load(Operand const* operands, Position at) {
    if constexpr (K == Kind::kPerColumn) at.row = 0;
    return load_pack<N>(row_start<T>(operands[Number], at) + at.column);
  }
  template <int N>
  __device__ static void store(Operand const* operands, Position at, Pack<T, N> const& values) {
    store_pack(row_start<T>(operands[Number], at) + at.column, values);
  }
};

// A tensor that is read one element at a time.
template <class T, int Number, Kind K>
struct Scattered {
  using Element = T;
  static constexpr int kNumber = Number;
  static constexpr Kind kKind = K;

  static bool allows(Operand const*, int) { return true; }
  template <int N>
  __device__ static Pack<T, N> load(Operand const* operands, Position at) {
    T const* row = row_start<T>(operands[Number], at);
    int64_t const stride = K == Kind::kPerRow ? 0 : operands[Number].stride[kColumn];
    Pack<T, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = row[(at.column + i) * stride];
    return values;
  }
};

template <class T, int Number>
using PerColumn = Contiguous<T, Number, Kind::kPerColumn>;
template <class T, int Number>
using Full = Contiguous<T, Number, Kind::kFull>;
template <class T, int Number>
using PerRow = Scattered<T, Number, Kind::kPerRow>;
template <class T, int Number>
using Strided = Scattered<T, Number, Kind::kStrided>;

// Gives a table's coordinate along one axis. No index reads outside the table.
template <int Along, bool Wraps, class Values>
struct Index : Values {
  __device__ static void move(Position& at, Operand const& table, int64_t index) {
    int64_t const size = table.size[Along];
    if (Wraps && (index < 0 || index >= size)) index = (index % size + size) % size;
    (Along == kOuter   ? at.outer
     : Along == kInner ? at.inner
     : Along == kRow   ? at.row
                       : at.column) = max(min(index, size - 1), int64_t(0));
  }
  static bool allows(Operand const* operands, int table, int columns) {
    return operands[table].size[Along] > 0 && Values::allows(operands, columns);
  }
};

// A table that is read through indices: an embedding's rows, or the pixels that a resizing mixes.
template <class Table, class... Indices>
struct Gathered : Table {
  static constexpr Kind kKind = Kind::kGathered;
  static constexpr bool kIsByRow = ((Indices::kKind == Kind::kPerRow) && ...);

  static bool allows(Operand const* operands, int columns) {
    return (!kIsByRow || Table::allows(operands, columns)) &&
           (Indices::allows(operands, Table::kNumber, columns) && ...);
  }
  template <int N>
  __device__ static auto load(Operand const* operands, Position at) {
    constexpr int kCount = kIsByRow ? 1 : N;
    return load_through<N>(operands, at, Indices::template load<kCount>(operands, at)...);
  }

 private:
  template <int N, class... Loaded>
  __device__ static auto load_through(Operand const* operands, Position at, Loaded... indices) {
    auto const place = [&](int column) {
      Position inside = moved(at, 0, column);
      (Indices::move(inside, operands[Table::kNumber], indices[column]), ...);
      return inside;
    };
    if constexpr (kIsByRow) {
      return Table::template load<N>(operands, place(0));
    } else {
      Pack<typename Table::Element, N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = Table::template load<1>(operands, place(i))[0];
      return values;
    }
  }
};

template <class Tree, class = typename Tree::Sources, class = typename Tree::Outputs>
struct Evaluator;

template <class Tree, class... Sources, class... Outputs>
struct Evaluator<Tree, List<Sources...>, List<Outputs...>> {
  template <int Index>
  using Output = cuda::std::tuple_element_t<Index, cuda::std::tuple<Outputs...>>;

  // Whether every tensor can move `columns` elements at a time.
  static bool allows(Operand const* operands, int columns) {
    return (Sources::allows(operands, columns) && ...) &&
           (Outputs::allows(operands, columns) && ...);
  }

  __device__ static bool may_read_early(Operand const* operands) {
    return ((operands[Sources::kNumber].is_early && Sources::kKind != Kind::kGathered) && ...);
  }

  // A tuple of `visit(source)`, or of `visit(source, its entry in the tuple given)`.
  template <class Visit>
  __device__ static auto map_sources(Visit visit) {
    return make_tuple(visit(Sources{})...);
  }
  template <class Visit, class Tuple>
  __device__ static auto map_sources(Visit visit, Tuple const& tuple) {
    return map_sources(visit, tuple, std::index_sequence_for<Sources...>{});
  }

  template <int N>
  __device__ static auto load(Operand const* operands, Position at) {
    return make_tuple(Sources::template load<N>(operands, at)...);
  }

  // A tuple with the unrounded values of each result.
  template <class Anchor, int N, class Loaded>
  __device__ static auto apply(Pack<Anchor, N> const& anchors, Loaded const& loaded) {
    using Values = decltype(apply_at(0, anchors, loaded, std::index_sequence_for<Sources...>{}));
    return apply(anchors, loaded, std::make_index_sequence<cuda::std::tuple_size_v<Values>>{});
  }

  // Rounds and writes the results, from number `First` on.
  template <int First = 0, class Results>
  __device__ static void store(Operand const* operands, Position at, Results const& results) {
    if constexpr (First < sizeof...(Outputs)) {
      using T = typename Output<First>::Element;
      Output<First>::store(operands, at, convert<T>(get<First>(results)));
      store<First + 1>(operands, at, results);
    }
  }

  template <class Anchor, int N>
  __device__ static void run(Operand const* operands, Position at, Pack<Anchor, N> const& anchors) {
    store(operands, at, apply(anchors, load<N>(operands, at)));
  }

 private:
  template <class Visit, class Tuple, size_t... S>
  __device__ static auto map_sources(Visit visit, Tuple const& tuple, std::index_sequence<S...>) {
    return make_tuple(visit(Sources{}, get<S>(tuple))...);
  }

  template <class Anchors, class Loaded, size_t... S>
  __device__ static auto apply_at(int i, Anchors const& anchors, Loaded const& loaded,
                                  std::index_sequence<S...>) {
    return Tree::apply(anchors[i], Wide<typename Sources::Element>(get<S>(loaded)[i])...);
  }

  template <class Anchor, int N, class Loaded, size_t... R>
  __device__ static auto apply(Pack<Anchor, N> const& anchors, Loaded const& loaded,
                               std::index_sequence<R...>) {
    constexpr std::index_sequence_for<Sources...> kSources{};
    using Values = decltype(apply_at(0, anchors, loaded, kSources));
    cuda::std::tuple<Pack<cuda::std::tuple_element_t<R, Values>, N>...> results;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Values const values = apply_at(i, anchors, loaded, kSources);
      ((get<R>(results)[i] = get<R>(values)), ...);
    }
    return results;
  }
};

}  // namespace tvm_cutlass
