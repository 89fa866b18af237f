cmake_minimum_required(VERSION 3.24...4.0)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(tilewise VERSION ${version} LANGUAGES CXX)

set(for_wheel OFF)
set(standalone OFF)
if(PROJECT_IS_TOP_LEVEL AND SKBUILD)
  set(for_wheel ON)
elseif(PROJECT_IS_TOP_LEVEL)
  set(standalone ON)
endif()
option(TILEWISE_PYTHON "Build the Python extension" ${for_wheel})
option(TILEWISE_TESTS "Build the C++ tests" OFF)
option(TILEWISE_FETCH_GOOGLETEST "Download GoogleTest if the tests need it and it is missing" ON)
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

# The standard headers are a third of the time to compile most files. Unlike g++, other compilers
# refuse a precompiled header in a file that has flags of its own.
function(precompile_headers target)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_precompile_headers(${target} PRIVATE <algorithm> <array> <atomic> <bit> <cmath>
      <functional> <future> <memory> <optional> <span> <sstream> <string> <vector> ${ARGN})
    if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)  # It then has more false warnings in std::string.
      target_compile_options(${target} PRIVATE
        -Wno-array-bounds -Wno-stringop-overflow -Wno-stringop-overread)
    endif()
  endif()
endfunction()

include(GNUInstallDirs)
file(GLOB sources CONFIGURE_DEPENDS src/api/*.cpp src/problem/*.cpp)
add_library(tilewise ${sources})
add_library(tilewise::tilewise ALIAS tilewise)
set_target_properties(tilewise PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(NOT BUILD_SHARED_LIBS)  # Two copies in one process stay apart, and calls within are direct.
  set_target_properties(tilewise PROPERTIES CXX_VISIBILITY_PRESET hidden)
endif()
precompile_headers(tilewise)
target_compile_features(tilewise PUBLIC cxx_std_20)
target_compile_definitions(tilewise PRIVATE TILEWISE_VERSION="${PROJECT_VERSION}")
target_include_directories(tilewise PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# What the library and its tests see, and its users do not.
add_library(tilewise_internals INTERFACE)
target_include_directories(tilewise_internals INTERFACE src)
target_link_libraries(tilewise PRIVATE $<BUILD_INTERFACE:tilewise_internals>)

add_subdirectory(src/cpu)
include(cmake/Cuda.cmake)

if(TILEWISE_INSTALL)
  include(cmake/Install.cmake)
endif()
if(TILEWISE_PYTHON)
  add_subdirectory(python)
endif()
if(TILEWISE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
