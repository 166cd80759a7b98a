# What to ask of nvcc and of the machine before the CUDA language is enabled.

# Sets `out` to nvcc's major and minor version, or to 0 if there is no nvcc.
function(ndsparse_nvcc_version out)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  set(${out} 0 PARENT_SCOPE)
  if(banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(${out} ${CMAKE_MATCH_1} PARENT_SCOPE)
  endif()
endfunction()

# Sets `out` to sm_80, sm_90, PTX for newer GPUs, and code for this machine's GPUs.
function(ndsparse_default_architectures out)
  set(architectures 80-real 90)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    set(present "")
  endif()
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  string(REPLACE "." "" present "${present}")
  string(REGEX MATCHALL "[0-9]+" present "${present}")
  foreach(gpu ${present})
    # Code for sm_80 runs on every sm_8x, and __grid_constant__ needs sm_70.
    if(gpu GREATER_EQUAL 80 AND gpu LESS_EQUAL 90)
      continue()
    elseif(gpu GREATER_EQUAL 70 AND gpu IN_LIST known)
      list(APPEND architectures ${gpu}-real)
    elseif(gpu LESS 80)
      message(WARNING "This nvcc cannot build ndsparse's kernels for this machine's sm_${gpu} GPU.")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${out} ${architectures} PARENT_SCOPE)
endfunction()
