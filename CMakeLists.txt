cmake_minimum_required(VERSION 3.26)
project(ndsparse LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The kernels need GCC or Clang. Set NDSPARSE_CPU=OFF to install without them.")
endif()

set(NDSPARSE_CUDA OFF CACHE STRING "Build the CUDA module: ON, OFF, or AUTO (when nvcc is found)")
set(NDSPARSE_ROCM AUTO CACHE STRING "Build the ROCm module: ON, OFF, or AUTO (when ROCm is found)")
option(NDSPARSE_SANITIZE "Build the CPU module with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

# Sets `out` to the folder of an installed Python package, without importing it.
function(ndsparse_package_dir out package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations, sep=';')"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${out} "${folder}" PARENT_SCOPE)
endfunction()

ndsparse_package_dir(nanobind_package nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_package}/cmake")
ndsparse_package_dir(jaxlib_package jaxlib)
find_path(XLA_FFI_INCLUDE_DIR xla/ffi/api/ffi.h HINTS "${jaxlib_package}/include" REQUIRED)
# The version of the jaxlib that holds those headers, as a list of numbers for C++.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import runpy, sys; print(*runpy.run_path(sys.argv[1])['__version_info__'], sep=',')"
          "${XLA_FFI_INCLUDE_DIR}/../version.py"
  OUTPUT_VARIABLE jaxlib_version OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(ndsparse_common INTERFACE)
target_include_directories(ndsparse_common INTERFACE csrc)
target_include_directories(ndsparse_common SYSTEM INTERFACE "${XLA_FFI_INCLUDE_DIR}")

# The extension module ndsparse._kernels.<name>, exposing the handlers of the given object libraries.
function(ndsparse_add_module name)
  nanobind_add_module(${name} STABLE_ABI FREE_THREADED NB_DOMAIN ndsparse csrc/common/module.cc)
  target_compile_definitions(${name} PRIVATE NDSPARSE_MODULE=${name}
                             NDSPARSE_JAXLIB_VERSION=${jaxlib_version})
  # nanobind's own library runs only on import, so build it the quickest way.
  get_target_property(nanobind_library ${name} LINK_LIBRARIES)
  list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
  target_compile_options(${nanobind_library} PRIVATE -Og)
  set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${name} PRIVATE ndsparse_common ${ARGN})
  install(TARGETS ${name} LIBRARY DESTINATION ndsparse/_kernels COMPONENT ${name})
endfunction()

include(cmake/cpu.cmake)
include(cmake/gpu.cmake)
