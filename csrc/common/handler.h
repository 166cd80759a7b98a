// Declares an XLA FFI handler and enters it in the table that Python registers.
#pragma once

#include <map>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/require.h"
#include "xla/ffi/api/ffi.h"

namespace ndsparse {

namespace ffi = xla::ffi;

inline std::map<std::string, XLA_FFI_Handler*>& Handlers() {
  static std::map<std::string, XLA_FFI_Handler*> handlers;
  return handlers;
}

// What show_config() prints about this module. Each back end defines it once.
std::map<std::string, std::string> BuildInfo();

// Kernels report failure by throwing; an exception that reached XLA would abort the process.
template <typename Body>
ffi::Error CatchErrors(Body&& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "ndsparse: out of memory");
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("ndsparse: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("ndsparse: ") + error.what());
  }
}

}  // namespace ndsparse

// Registers the void function `body` as the target "ndsparse_<name>". Traits may follow `binding`.
#define NDSPARSE_HANDLER(name, body, binding, ...)                                   \
  static XLA_FFI_Error* name##_handler(XLA_FFI_CallFrame* frame) {                   \
    static auto* handler =                                                           \
        (binding)                                                                    \
            .To(                                                                     \
                [](auto... args) -> ::xla::ffi::Error {                              \
                  return ::ndsparse::CatchErrors([&] { body(std::move(args)...); }); \
                },                                                                   \
                {__VA_ARGS__})                                                       \
            .release();                                                              \
    return handler->Call(frame);                                                     \
  }                                                                                  \
  [[maybe_unused]] static const bool name##_is_registered =                          \
      ::ndsparse::Handlers().emplace(#name, name##_handler).second
