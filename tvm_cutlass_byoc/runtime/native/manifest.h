// What the runtime reads of manifest.json, and the shapes and values that it allows.
#pragma once

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

#include "files.h"

namespace serving {

constexpr int kFormatVersion = 2;

using Range = std::pair<int64_t, int64_t>;  // The lowest and the highest.
using Sizes = std::map<std::string, int64_t>;
using Shapes = std::vector<ffi::Shape>;

inline Range range_from(const Json& pair) {
  return {pair.at(0).as<int64_t>(), pair.at(1).as<int64_t>()};
}

struct Dimension {
  Range range;
  // The dimension takes only the sizes that leave one of these remainders.
  int64_t period = 1;
  std::vector<int64_t> remainders = {0};

  // `size` if it is allowed, else the next that is, upwards (1) or downwards (-1).
  int64_t nearest(int64_t size, int direction) const {
    int64_t distance = period;
    for (int64_t remainder : remainders) {
      distance = std::min(distance, ((remainder - size) * direction % period + period) % period);
    }
    return size + direction * distance;
  }
};

struct Axis {
  int64_t size;
  std::optional<std::string> dimension;  // If it has one, its size is dynamic.
};

inline std::ostream& operator<<(std::ostream& stream, const Axis& axis) {
  return axis.dimension ? stream << *axis.dimension : stream << axis.size;
}

// The fields are those of TensorSpec in runtime/manifest.py.
struct TensorSpec {
  struct Lookup {
    std::string rows;
    bool wraps;
    int64_t shift;
  };

  explicit TensorSpec(const Json& fields)
      : name(fields["name"].as<std::string>()),
        dtype(ffi::StringToDLDataType(fields["dtype"].as<ffi::String>())),
        limit(fields["limit"] ? fields["limit"].as<double>() : 0) {
    for (const Json& size : fields["shape"].items()) {
      shape.push_back(size.is_text() ? Axis{0, size.as<std::string>()} : Axis{size.as<int64_t>()});
    }
    if (fields["index_range"]) index_range = range_from(fields["index_range"]);
    for (const Json& each : fields["index_dimensions"].items()) {
      index_dimensions.push_back(
          {each.at(0).as<std::string>(), each.at(1).as<bool>(), each.at(2).as<int64_t>()});
    }
    for (const Json& each : fields["overflow_shows_as"].items()) {
      overflow_shows_as.push_back(each.as<std::string>());
    }
  }

  ffi::Shape shape_at(const Sizes& sizes) const {
    std::vector<int64_t> found;
    for (const Axis& axis : shape) {
      found.push_back(axis.dimension ? sizes.at(*axis.dimension) : axis.size);
    }
    return found;
  }

  // The values that an integer input may hold, where the dimensions have these sizes.
  Range value_range(const Sizes& sizes) const {
    if (dtype.code != kDLInt && dtype.code != kDLUInt) return {0, 0};
    const int64_t most = INT64_MAX >> std::max(64 - dtype.bits - (dtype.code == kDLUInt), 0);
    auto [low, high] = index_range.value_or(Range{INT64_MIN, INT64_MAX});
    low = std::max(low, dtype.code == kDLUInt ? 0 : -most - 1), high = std::min(high, most);
    for (const Lookup& lookup : index_dimensions) {
      const int64_t rows = sizes.at(lookup.rows);
      low = std::max(low, -rows * lookup.wraps - lookup.shift);
      high = std::min(high, rows - 1 - lookup.shift);
    }
    return {low, high};
  }

  std::string name;
  DLDataType dtype;
  double limit;
  std::vector<Axis> shape;
  std::optional<Range> index_range;
  std::vector<Lookup> index_dimensions;
  std::vector<std::string> overflow_shows_as;
};

class Manifest {
 public:
  Manifest(std::string_view source, const std::string& path) {
    reading(path, [&] { parse(Json::parse(source), path); });
  }

  // The inputs' shapes where each dimension is at one end of its range.
  Shapes shapes_at(int64_t Range::* end) const {
    Sizes sizes;
    for (const auto& [name, dimension] : dimensions_) sizes[name] = dimension.range.*end;
    Shapes shapes;
    for (const TensorSpec& spec : inputs) shapes.push_back(spec.shape_at(sizes));
    return shapes;
  }
  Shapes smallest_shapes() const { return shapes_at(&Range::first); }
  Shapes largest_shapes() const { return shapes_at(&Range::second); }

  // The size of each dynamic dimension, if the build takes inputs of these shapes.
  Sizes check_shapes(const Shapes& shapes) const {
    Sizes sizes;
    std::map<std::string, std::string> first_input;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const TensorSpec& spec = inputs[i];
      auto refuse = [&](const auto&... cause) {
        fail(TVM_CUTLASS_BAD_SHAPE, "Input ", spec.name, " has shape ", spelt(shapes[i]), cause...);
      };
      auto takes = [&] { return text(", but this build takes (", joined(spec.shape), "). "); };
      if (shapes[i].size() != spec.shape.size()) {
        refuse(takes(), "Reshape it to ", spec.shape.size(), " dimensions.");
      }
      for (size_t axis = 0; axis < spec.shape.size(); ++axis) {
        const int64_t size = shapes[i][axis];
        if (!spec.shape[axis].dimension) {
          if (size == spec.shape[axis].size) continue;
          refuse(takes(), "Pad or truncate it, or compile with a range for that dimension.");
        }
        const std::string& name = *spec.shape[axis].dimension;
        const Dimension& dimension = dimensions_.at(name);
        if (const auto [low, high] = dimension.range; size < low || size > high) {
          refuse(", but this build allows ", name, " from ", low, " to ", high, ". ",
                 size < low ? "Pad" : "Truncate or split", " it, or compile with a wider range.");
        }
        if (const int64_t above = dimension.nearest(size, 1); size != above) {
          refuse(", but the model's own shapes do not fit together where ", name, " is ", size,
                 ". Pad it to ", above, ", or cut it to ", dimension.nearest(size, -1), ".");
        }
        first_input.emplace(name, spec.name);
        if (const int64_t agreed = sizes.emplace(name, size).first->second; size != agreed) {
          refuse(", so ", name, " is ", size, ", but in ", first_input[name], " it is ", agreed,
                 ". Give every input the same ", name, ".");
        }
      }
    }
    return sizes;
  }

  int sm;
  bool grows;
  std::string library_sha256;
  std::vector<TensorSpec> inputs, outputs, weights;

 private:
  void parse(const Json& fields, const std::string& path) {
    if (const int version = fields["format_version"].as<int>(); version != kFormatVersion) {
      fail(TVM_CUTLASS_BAD_FOLDER, path, " has format version ", version, ", and this library ",
           "reads ", kFormatVersion, ". Compile the model again, and export it with that release.");
    }
    sm = fields["sm"].as<int>(), grows = fields["grows"].as<bool>();
    library_sha256 = fields["library_sha256"].as<std::string>();
    for (const std::string& name : fields["dimensions"].keys()) {
      Dimension& dimension = dimensions_[name] = {range_from(fields["dimensions"][name])};
      if (const Json pattern = fields["remainders"][name]) {
        dimension.period = std::max<int64_t>(pattern.at(0).as<int64_t>(), 1);
        dimension.remainders = pattern.at(1).integers();
      }
    }
    for (const Json& each : fields["inputs"].items()) inputs.emplace_back(each);
    for (const Json& each : fields["outputs"].items()) outputs.emplace_back(each);
    for (const Json& each : fields["weights"].items()) weights.emplace_back(each);
    for (const TensorSpec& spec : inputs) {
      for (const Axis& axis : spec.shape) {
        if (!axis.dimension || dimensions_.count(*axis.dimension)) continue;
        throw ffi::Error("KeyError", *axis.dimension + " has no range", "");
      }
    }
  }

  std::map<std::string, Dimension> dimensions_;
};

}  // namespace serving
