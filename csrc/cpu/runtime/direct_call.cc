#include "cpu/runtime/direct_call.h"

#include <cstddef>
#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "cpu/runtime/parallel.h"

// XLA's header leaves this to whoever calls the handler.
struct XLA_FFI_Error {
  std::string message;
};

namespace ndsparse::cpu {
namespace {

// Stands in for XLA's context, which handlers only pass back.
struct Pool {
  int64_t threads;
  std::vector<std::pair<XLA_FFI_Task*, void*>> helpers;
};

// Never returns, so it can stand for a function of any result.
[[noreturn]] void RefuseCall(void*) {
  throw std::runtime_error("this handler needs a part of XLA's runtime that a direct call lacks");
}

// The part of XLA's runtime that our handlers use.
XLA_FFI_Api MakeApi() {
  XLA_FFI_Api api = {};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                     XLA_FFI_API_MINOR};
  // The rest of the struct is function pointers, whose names differ between versions of XLA.
  const auto refuse = &RefuseCall;
  for (size_t at = offsetof(XLA_FFI_Api, XLA_FFI_Error_Create); at < sizeof api;
       at += sizeof refuse) {
    std::memcpy(reinterpret_cast<char*>(&api) + at, &refuse, sizeof refuse);
  }
  api.XLA_FFI_Error_Create = [](auto* args) { return new XLA_FFI_Error{args->message}; };
  api.XLA_FFI_ThreadPool_NumThreads = [](auto* args) -> XLA_FFI_Error* {
    *args->num_threads = reinterpret_cast<Pool*>(args->ctx)->threads;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](auto* args) -> XLA_FFI_Error* {
    reinterpret_cast<Pool*>(args->ctx)->helpers.emplace_back(args->task, args->data);
    return nullptr;
  };
  return api;
}

template <typename Kind>
struct BufferList {
  BufferList(std::vector<HostArray>& arrays, Kind kind) : kinds(arrays.size(), kind) {
    for (auto& [address, type, shape] : arrays) {
      pointers.push_back(&buffers.emplace_back(XLA_FFI_Buffer{
          XLA_FFI_Buffer_STRUCT_SIZE, nullptr, static_cast<XLA_FFI_DataType>(type),
          reinterpret_cast<void*>(address), static_cast<int64_t>(shape.size()), shape.data()}));
    }
  }

  int64_t size() const { return kinds.size(); }

  std::vector<Kind> kinds;
  std::deque<XLA_FFI_Buffer> buffers;
  std::vector<void*> pointers;
};

struct AttributeList {
  explicit AttributeList(const std::vector<HostAttribute>& attributes) {
    for (const auto& [name, is_text, value] : attributes) {
      const auto& [address, number, shape] = value;
      const auto type = static_cast<XLA_FFI_DataType>(number);
      char* data = reinterpret_cast<char*>(address);
      const size_t size = shape.empty() ? 1 : shape[0];
      names.push_back(&texts.emplace_back(XLA_FFI_ByteSpan{name.data(), name.size()}));
      if (is_text) {
        kinds.push_back(XLA_FFI_AttrType_STRING);
        values.push_back(&texts.emplace_back(XLA_FFI_ByteSpan{data, size}));
      } else if (shape.empty()) {
        kinds.push_back(XLA_FFI_AttrType_SCALAR);
        values.push_back(&scalars.emplace_back(XLA_FFI_Scalar{type, data}));
      } else {
        kinds.push_back(XLA_FFI_AttrType_ARRAY);
        values.push_back(&vectors.emplace_back(XLA_FFI_Array{type, size, data}));
      }
    }
  }

  std::vector<XLA_FFI_AttrType> kinds;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  std::deque<XLA_FFI_ByteSpan> texts;
  std::deque<XLA_FFI_Scalar> scalars;
  std::deque<XLA_FFI_Array> vectors;
};

// Sets whether this thread treats subnormal numbers as zeros. Returns the earlier setting.
bool FlushSubnormals(bool flush) {
#if defined(__x86_64__)
  constexpr unsigned kInputsAndResults = 0x8040;
  const unsigned state = _mm_getcsr();
  _mm_setcsr(flush ? state | kInputsAndResults : state & ~kInputsAndResults);
  return state & kInputsAndResults;
#elif defined(__aarch64__)
  constexpr uint64_t kFlushToZero = 1 << 24;
  uint64_t state;
  asm volatile("mrs %0, fpcr" : "=r"(state));
  asm volatile("msr fpcr, %0" ::"r"(flush ? state | kFlushToZero : state & ~kFlushToZero));
  return state & kFlushToZero;
#else
  return false;
#endif
}

class SubnormalMode {
 public:
  explicit SubnormalMode(bool flush) : earlier_(FlushSubnormals(flush)) {}
  ~SubnormalMode() { FlushSubnormals(earlier_); }

 private:
  const bool earlier_;
};

void CountThreads(ffi::ThreadPool pool, ffi::ResultBufferR0<ffi::S32> count) {
  *count->typed_data() = ThreadCount(pool);
}

NDSPARSE_HANDLER(thread_count, CountThreads,
                 ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Ret<ffi::BufferR0<ffi::S32>>());

}  // namespace

void CallDirectly(const std::string& handler, std::vector<HostArray> operands,
                  std::vector<HostArray> results, std::vector<HostAttribute> attributes,
                  int64_t threads, bool flush_subnormals) {
  const SubnormalMode mode(flush_subnormals);
  static const XLA_FFI_Api api = MakeApi();
  Pool pool{threads, {}};
  BufferList in(operands, XLA_FFI_ArgType_BUFFER);
  BufferList out(results, XLA_FFI_RetType_BUFFER);
  AttributeList named(attributes);
  XLA_FFI_CallFrame frame = {};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api, frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.ctx = reinterpret_cast<decltype(frame.ctx)>(&pool);
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, in.size(), in.kinds.data(), in.pointers.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, out.size(), out.kinds.data(),
                out.pointers.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE,
                 nullptr,
                 static_cast<int64_t>(attributes.size()),
                 named.kinds.data(),
                 named.names.data(),
                 named.values.data()};
  const std::unique_ptr<XLA_FFI_Error> error(Handlers().at(handler)(&frame));
  // A loop's caller has done its helpers' work, so these only free themselves.
  for (const auto& [task, data] : pool.helpers) task(data);
  if (error) throw std::runtime_error(error->message);
}

}  // namespace ndsparse::cpu
