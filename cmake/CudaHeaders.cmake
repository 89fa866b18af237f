# Finds cuda.h and nvrtc.h, in NVIDIA's wheels or in a toolkit. Nothing of CUDA is linked.

set(cuda_hints)
if(TILEWISE_PYTHON AND Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
    OUTPUT_VARIABLE wheel_folders ERROR_QUIET)
  foreach(folder IN LISTS wheel_folders)
    list(APPEND cuda_hints ${folder}/cuda_runtime ${folder}/cuda_nvrtc ${folder}/cu13)
  endforeach()
endif()
list(APPEND cuda_hints
  ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /opt/cuda)

find_path(TILEWISE_CUDA_INCLUDE_DIR cuda.h HINTS ${cuda_hints} PATH_SUFFIXES include NO_CACHE)
find_path(TILEWISE_NVRTC_INCLUDE_DIR nvrtc.h HINTS ${cuda_hints} PATH_SUFFIXES include NO_CACHE)
if(NOT TILEWISE_CUDA_INCLUDE_DIR OR NOT TILEWISE_NVRTC_INCLUDE_DIR)
  message(FATAL_ERROR
    "tilewise needs cuda.h and nvrtc.h, from CUDA 12.4 or later. Set CUDA_HOME to a toolkit.")
endif()
