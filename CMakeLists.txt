cmake_minimum_required(VERSION 3.24...4.0)
project(tilewise VERSION 0.1.0 LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(standalone ON)
else()
  set(standalone OFF)
endif()
option(TILEWISE_PYTHON "Build the Python extension" ${SKBUILD})
option(TILEWISE_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
option(TILEWISE_INSTALL "Install the library, its headers and its CMake package" ${standalone})

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)
# g++ 12 warns falsely of overlapping copies inside std::string.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)

file(GLOB sources CONFIGURE_DEPENDS src/api/*.cpp src/problem/*.cpp src/cuda/*.cpp)
add_library(tilewise ${sources})
add_library(tilewise::tilewise ALIAS tilewise)
target_compile_features(tilewise PUBLIC cxx_std_20)
target_compile_definitions(tilewise PRIVATE TILEWISE_VERSION="${PROJECT_VERSION}")
target_include_directories(tilewise PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

# What the library and its tests see, and its users do not.
include(cmake/CudaHeaders.cmake)
add_library(tilewise_internals INTERFACE)
target_include_directories(tilewise_internals INTERFACE src)
target_include_directories(tilewise_internals SYSTEM INTERFACE
  ${TILEWISE_CUDA_INCLUDE_DIR} ${TILEWISE_NVRTC_INCLUDE_DIR})
target_link_libraries(tilewise PRIVATE $<BUILD_INTERFACE:tilewise_internals> ${CMAKE_DL_LIBS})

# The GPU kernels travel as text, and are compiled at first use.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/kernels/*.cuh src/kernels/*.h src/rules/*.h)
list(APPEND kernel_sources ${PROJECT_SOURCE_DIR}/include/tilewise/dtype.h)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DROOT=${PROJECT_SOURCE_DIR}" "-DFILES=${kernel_sources}"
          -DOUTPUT=embedded.cpp -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
  DEPENDS ${kernel_sources} cmake/Embed.cmake
  COMMENT "Embedding the GPU kernels"
  VERBATIM)
target_sources(tilewise PRIVATE ${PROJECT_BINARY_DIR}/embedded.cpp)

if(EXISTS ${PROJECT_SOURCE_DIR}/src/cpu/CMakeLists.txt)
  add_subdirectory(src/cpu)
endif()

if(TILEWISE_PYTHON)
  add_subdirectory(python)
endif()
if(TILEWISE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
