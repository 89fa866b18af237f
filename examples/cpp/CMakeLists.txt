cmake_minimum_required(VERSION 3.24)
project(tilewise_examples LANGUAGES C CXX)
enable_testing()

if(NOT TARGET tilewise::tilewise)  # As it is after add_subdirectory(path/to/tilewise).
  find_package(tilewise 0.1 REQUIRED)
endif()

function(add_example name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE tilewise::tilewise ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_example(on_cpu on_cpu.cpp)
add_example(from_c from_c.c)

# The example allocates with the CUDA runtime. tilewise itself does not need it.
find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cudart)
  add_example(on_gpu on_gpu.cpp CUDA::cudart)
  set_tests_properties(on_gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()
