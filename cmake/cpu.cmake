file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cc)
add_library(cpu_handlers OBJECT ${cpu_sources})
target_link_libraries(cpu_handlers PUBLIC ndsparse_common)

ndsparse_add_module(_cpu cpu_handlers)
