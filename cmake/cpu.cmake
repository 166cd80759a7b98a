file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cc)
list(FILTER cpu_sources EXCLUDE REGEX csrc/cpu/simd/)
add_library(cpu_handlers OBJECT ${cpu_sources})
target_link_libraries(cpu_handlers PUBLIC ndsparse_common)
# Reading XLA's header takes longer than compiling many of these files.
target_precompile_headers(cpu_handlers PRIVATE <xla/ffi/api/ffi.h>)
set(cpu_libraries cpu_handlers)

# One more copy of the inner loops, compiled with the given flags.
macro(ndsparse_add_isa isa)
  add_library(cpu_${isa} OBJECT csrc/cpu/simd/kernels.cc csrc/cpu/simd/layers.cc
                                 csrc/cpu/simd/contractions.cc csrc/cpu/simd/neighbours.cc)
  target_include_directories(cpu_${isa} PRIVATE csrc)
  target_compile_definitions(cpu_${isa} PRIVATE NDSPARSE_ISA=${isa})
  target_compile_options(cpu_${isa} PRIVATE -ffp-contract=fast ${ARGN})
  list(APPEND cpu_libraries cpu_${isa})
endmacro()

set_source_files_properties(csrc/cpu/simd/neighbours.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
ndsparse_add_isa(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2_flags -mavx2 -mfma -mf16c -mpopcnt)
  ndsparse_add_isa(avx2 ${avx2_flags} -mtune=haswell)
  ndsparse_add_isa(avx512 ${avx2_flags} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
  target_compile_definitions(cpu_handlers PRIVATE NDSPARSE_HAS_AVX)
endif()

ndsparse_add_module(_cpu ${cpu_libraries})
target_compile_definitions(_cpu PRIVATE NDSPARSE_HAS_HOST_CODE)

if(NDSPARSE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  # These treble the time to compile. ASan still sees a stray pointer when it is used.
  set(left_out -fno-sanitize=null,alignment,pointer-overflow,object-size,vptr
               -fno-sanitize-address-use-after-scope)
  foreach(library ${cpu_libraries})
    target_compile_options(${library} PRIVATE ${sanitizers} ${left_out} -Og -g1
                           --param=asan-instrumentation-with-call-threshold=0)
    target_compile_definitions(${library} PRIVATE _GLIBCXX_ASSERTIONS)
  endforeach()
  target_link_options(_cpu PRIVATE ${sanitizers})
endif()
