# The GPU back end. It needs cuda.h and nvrtc.h, from NVIDIA's wheels or a toolkit, and links
# nothing of CUDA.

set(cuda_hints)
if(TILEWISE_PYTHON AND Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
    OUTPUT_VARIABLE wheel_folders ERROR_QUIET)
  foreach(folder IN LISTS wheel_folders)
    list(APPEND cuda_hints ${folder}/cuda_runtime ${folder}/cuda_nvrtc ${folder}/cu13)
  endforeach()
endif()
list(TRANSFORM cuda_hints APPEND /lib OUTPUT_VARIABLE wheel_libraries)
list(APPEND cuda_hints
  ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /opt/cuda)

find_path(cuda_include cuda.h HINTS ${cuda_hints} PATH_SUFFIXES include NO_CACHE)
find_path(nvrtc_include nvrtc.h HINTS ${cuda_hints} PATH_SUFFIXES include NO_CACHE)
set(cuda_by_default OFF)
if(TILEWISE_PYTHON OR (cuda_include AND nvrtc_include))
  set(cuda_by_default ON)
endif()
option(TILEWISE_CUDA "Build the GPU back end" ${cuda_by_default})

if(NOT TILEWISE_CUDA)
  message(STATUS "tilewise: building for the CPU alone, as TILEWISE_CUDA is off")
  target_sources(tilewise PRIVATE src/cuda/absent/backend.cpp)
  return()
endif()
if(NOT cuda_include OR NOT nvrtc_include)
  message(FATAL_ERROR
    "tilewise needs cuda.h and nvrtc.h, from CUDA 12.4 or later. Set CUDA_HOME to a toolkit.")
endif()

# The kernels travel as text, and are compiled at first use.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/kernels/*.cuh src/kernels/*.h src/rules/*.h)
list(APPEND kernel_sources ${PROJECT_SOURCE_DIR}/include/tilewise/dtype.h)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DROOT=${PROJECT_SOURCE_DIR}" "-DFILES=${kernel_sources}"
          -DOUTPUT=embedded.cpp -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
  DEPENDS ${kernel_sources} cmake/Embed.cmake
  COMMENT "Embedding the GPU kernels"
  VERBATIM)

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.cpp)
target_sources(tilewise PRIVATE ${cuda_sources} ${PROJECT_BINARY_DIR}/embedded.cpp)
target_include_directories(tilewise_internals SYSTEM INTERFACE ${cuda_include} ${nvrtc_include})
target_link_libraries(tilewise PRIVATE ${CMAKE_DL_LIBS})
