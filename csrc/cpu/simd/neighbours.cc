// The neighbour searches of one instruction set. The build names its namespace through
// NDSPARSE_ISA, and forbids fused multiply-adds here: every back end must round distances alike.
#include "cpu/simd/neighbours.h"

#include <cfloat>

#include "cpu/simd/select.h"

namespace ndsparse::cpu::NDSPARSE_ISA {
namespace {

template <typename T>
using Lanes = Vec<T, kLanes<T>>;

template <typename T>
NDSPARSE_INLINE Lanes<T> Load(const T* from) {
  return Read<Lanes<T>>(from);
}

// A bit for each of kTreeWidth lanes. `test(i)` compares vectors of T that start at lane i.
template <typename T, typename Test>
NDSPARSE_INLINE unsigned Passing(Test test) {
  unsigned bits = 0;
  NDSPARSE_UNROLL
  for (int i = 0; i < kTreeWidth; i += kLanes<T>) bits |= LaneBits(test(i)) << i;
  return bits;
}

template <typename T>
NDSPARSE_INLINE bool Precedes(Neighbour<T> a, Neighbour<T> b) {
  return (a.distance < b.distance) | ((a.distance == b.distance) & (a.index < b.index));
}

// Calls use(leaf, lane bits, distances) on the points that are no farther than `bound`. If
// kShrinks, `use` may lower the bound, and the nearest children come first.
template <typename T, bool kShrinks, typename Use>
class Walk {
 public:
  Walk(const TreeView<T>& tree, const Query<T>& query, const Neighbour<T>& bound, Use use)
      : tree_(tree), query_(query), bound_(bound), use_(use) {}

  NDSPARSE_INLINE void Run() {
    VisitImage(0);
    const auto& all = tree_.nodes[tree_.shape.starts[tree_.shape.root + 1]];
    for (int first = 0; first + kTreeWidth <= query_.images; first += kTreeWidth) {
      unsigned near = Passing<T>([&](int i) {
        return SumOfSquares([&](int axis) {
                 const auto shift = Load(query_.shifts + axis * query_.images + first + i);
                 return Gap(axis, all.low[axis][0], all.high[axis][0], shift);
               }) <= bound_.distance;
      });
      for (near &= ~unsigned{first == 0}; near; near &= near - 1) {
        VisitImage(first + __builtin_ctz(near));
      }
    }
  }

 private:
  template <typename Term>
  NDSPARSE_INLINE Lanes<T> SumOfSquares(Term term) const {
    Lanes<T> sum = term(0);
    sum *= sum;
    NDSPARSE_UNROLL
    for (int axis = 1; axis < kMostDimensions; ++axis) {
      if (axis < query_.dimensions) sum += term(axis) * term(axis);
    }
    return sum;
  }

  // Rounds as a distance does, and so is never more than that of a point between the bounds.
  template <typename Bound, typename Shift>
  NDSPARSE_INLINE Lanes<T> Gap(int axis, Bound low, Bound high, Shift shift) const {
    const T at = query_.point.at[axis];
    return Max<Lanes<T>>(Max<Lanes<T>>((at - high) + shift, (low - at) - shift), Lanes<T>{});
  }

  NDSPARSE_INLINE Lanes<T> Distances(const Leaf<T, kTreeWidth>& leaf, int i, const T* shift,
                                     int stride) const {
    return SumOfSquares([&](int axis) {
      return (query_.point.at[axis] - Load(leaf.at[axis] + i)) + shift[axis * stride];
    });
  }

  NDSPARSE_INLINE void VisitImage(int image) {
    image_ = image;
    for (int axis = 0; axis < query_.dimensions; ++axis) {
      shift_[axis] = query_.shifts[axis * query_.images + image];
    }
    VisitNode(tree_.shape.root, 0);
  }

  void VisitNode(int level, int64_t number) {
    const auto& node = tree_.nodes[tree_.shape.starts[level] + number];
    const int32_t group = query_.point.group;
    alignas(64) T gaps[kTreeWidth];
    unsigned open = Passing<T>([&](int i) {
      const auto gap = SumOfSquares([&](int axis) {
        return Gap(axis, Load(node.low[axis] + i), Load(node.high[axis] + i), shift_[axis]);
      });
      Write(gaps + i, gap);
      return gap <= bound_.distance;
    });
    open &= Passing<int32_t>([&](int i) {
      return (Load(node.first_group + i) <= group) & (Load(node.last_group + i) >= group);
    });
    while (open) {
      int lane = __builtin_ctz(open);
      for (unsigned rest = open & (open - 1); kShrinks && rest; rest &= rest - 1) {
        lane = gaps[__builtin_ctz(rest)] < gaps[lane] ? __builtin_ctz(rest) : lane;
      }
      open &= ~(1u << lane);
      if (kShrinks && !Precedes<T>({gaps[lane], node.least_index[lane]}, bound_)) continue;
      const int64_t child = number * kTreeWidth + lane;
      level == 0 ? VisitLeaf(child) : VisitNode(level - 1, child);
      if (kShrinks) open &= Passing<T>([&](int i) { return Load(gaps + i) <= bound_.distance; });
    }
  }

  NDSPARSE_INLINE void VisitLeaf(int64_t number) {
    const auto& leaf = tree_.leaves[number];
    const Point<T>& point = query_.point;
    alignas(64) T distances[kTreeWidth];
    unsigned near = Passing<T>([&](int i) {
      Write(distances + i, Distances(leaf, i, shift_, 1));
      return Load(distances + i) <= bound_.distance;
    });
    near &= Passing<int32_t>([&](int i) {
      return (Load(leaf.group + i) == point.group) & (Load(leaf.index + i) != point.index);
    });
    if (query_.images > 1 && bound_.distance >= query_.surely_nearest) {
      near = WithoutNearerImage(leaf, near, distances);
    }
    use_(leaf, near, distances);
  }

  // Of images that are equally near, the first counts.
  unsigned WithoutNearerImage(const Leaf<T, kTreeWidth>& leaf, unsigned near,
                              const T* distances) const {
    const unsigned unsure =
        Passing<T>([&](int i) { return Load(distances + i) >= query_.surely_nearest; });
    for (int image = 0; image < query_.images && (near & unsure); ++image) {
      near &= ~Passing<T>([&](int i) {
        const auto other = Distances(leaf, i, query_.shifts + image, query_.images);
        const auto own = Load(distances + i);
        return image < image_ ? other <= own : other < own;
      });
    }
    return near;
  }

  const TreeView<T>& tree_;
  const Query<T> query_;
  const Neighbour<T>& bound_;
  Use use_;
  int image_ = 0;
  T shift_[kMostDimensions];
};

template <typename T>
int64_t Within(const TreeView<T>& tree, const Query<T>& query, T limit, int32_t* found) {
  int64_t count = 0;
  const int64_t most = tree.shape.leaves * kTreeWidth;
  const auto use = [&count, most, found](const auto& leaf, unsigned near, const T*) {
    int64_t end = count;
    NDSPARSE_UNROLL
    for (int i = 0; i < kTreeWidth; i += kSelectLanes) {
      const unsigned bits = near >> i & ((1u << kSelectLanes) - 1);
      Write(found + end, Compress(bits, Read<SelectVector>(leaf.index + i)));
      end += kSelectLanes == 1 ? bits : __builtin_popcount(bits);
    }
    count = Min(end, most);
  };
  const Neighbour<T> bound{limit, INT32_MAX};
  Walk<T, false, decltype(use)>(tree, query, bound, use).Run();
  return count;
}

// Puts `neighbour` in the place of heap[hole], where the farthest is at the top.
template <typename T>
NDSPARSE_INLINE void SiftDown(Neighbour<T>* heap, int64_t size, int64_t hole,
                              Neighbour<T> neighbour) {
  for (int64_t child; (child = 2 * hole + 1) < size; hole = child) {
    child += Precedes(heap[child], heap[Min(child + 1, size - 1)]);
    if (!Precedes(neighbour, heap[child])) break;
    heap[hole] = heap[child];
  }
  heap[hole] = neighbour;
}

template <typename T>
int64_t Nearest(const TreeView<T>& tree, const Query<T>& query, int64_t k, Neighbour<T>* heap) {
  int64_t count = 0;
  Neighbour<T> bound{static_cast<T>(sizeof(T) == 4 ? FLT_MAX : DBL_MAX), INT32_MAX};
  const auto make_heap = [&] {
    for (int64_t i = count / 2 - 1; i >= 0; --i) SiftDown(heap, count, i, heap[i]);
  };
  const auto use = [&](const auto& leaf, unsigned near, const T* distances) {
    for (; near; near &= near - 1) {
      const int lane = __builtin_ctz(near);
      const Neighbour<T> neighbour{distances[lane], leaf.index[lane]};
      if (count < k) {
        heap[count++] = neighbour;
        if (count < k) continue;
        make_heap();
      } else if (Precedes(neighbour, bound)) {
        SiftDown(heap, k, 0, neighbour);
      }
      bound = heap[0];
    }
  };
  Walk<T, true, decltype(use)>(tree, query, bound, use).Run();
  if (count < k) make_heap();
  return count;
}

// A number's place is the count of the smaller ones, which takes no branch on the numbers.
void SortByRank(const int32_t* numbers, int count, int32_t* sorted) {
  constexpr int kStep = kLanes<int32_t>;
  for (int first = 0; first < count; first += kStep) {
    const auto own = Load(numbers + first);
    Lanes<int32_t> ranks{};
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) ranks -= own > numbers[i];
    for (int lane = 0; lane < Min(kStep, count - first); ++lane) sorted[ranks[lane]] = own[lane];
  }
}

}  // namespace

extern const NeighbourKernels kNeighbours = {{Within<float>, Nearest<float>},
                                             {Within<double>, Nearest<double>},
                                             SortByRank,
                                             64 * kLanes<int32_t>};

}  // namespace ndsparse::cpu::NDSPARSE_ISA
