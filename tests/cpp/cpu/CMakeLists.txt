# The CPU back end's tests. They also build alone, without the rest of the library, which keeps the
# sanitizer and cross builds in cpu.mk short.
cmake_minimum_required(VERSION 3.24...4.0)
project(tilewise_cpu_tests LANGUAGES CXX)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
  add_compile_options(-Wall -Wextra)
  include_directories(${root}/include ${root}/src)
  option(SANITIZE "Build with AddressSanitizer and UBSan" OFF)
  if(SANITIZE)
    add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
    add_link_options(-fsanitize=address,undefined)
    # Checks that are calls, and less optimisation, halve the time to compile.
    add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
    set(TILEWISE_KERNEL_OPTIMISATION -O1)
  endif()
  enable_testing()
  set(programs builder.cpp derivative.cpp message.cpp programs.cpp)
  list(TRANSFORM programs PREPEND ${root}/src/problem/)
  set_source_files_properties(${programs} PROPERTIES COMPILE_OPTIONS -O0)
  add_library(tilewise STATIC ${programs})
  add_subdirectory(${root}/src/cpu cpu)
endif()
if(CMAKE_CROSSCOMPILING)
  set(GOOGLETEST_SOURCES /usr/src/googletest/googletest CACHE PATH "GoogleTest's sources")
  add_library(gtest ${GOOGLETEST_SOURCES}/src/gtest-all.cc ${GOOGLETEST_SOURCES}/src/gtest_main.cc)
  target_include_directories(gtest SYSTEM PUBLIC ${GOOGLETEST_SOURCES} ${GOOGLETEST_SOURCES}/include)
  target_compile_options(gtest PRIVATE -O0)
  add_library(GTest::gtest_main ALIAS gtest)
else()
  find_package(GTest REQUIRED)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

set(tests attention_test.cpp interpreter_test.cpp same_bits_test.cpp serving_test.cpp
  threads_test.cpp values_test.cpp)
add_executable(tilewise_cpu_tests ${tests} array.cpp call.cpp masking.cpp reference.cpp)
target_include_directories(tilewise_cpu_tests PRIVATE ${root}/src)
target_link_libraries(tilewise_cpu_tests PRIVATE tilewise GTest::gtest_main OpenMP::OpenMP_CXX)
set_source_files_properties(${tests} masking.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_target_properties(tilewise_cpu_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
add_test(NAME tilewise_cpu_tests COMMAND tilewise_cpu_tests --gtest_brief=1)
# Threads that spin are slow on a machine that is running other tests.
set_tests_properties(tilewise_cpu_tests PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  get_source_file_property(amx_flags ${root}/src/cpu/isa/amx.cpp
    TARGET_DIRECTORY tilewise COMPILE_OPTIONS)
  target_sources(tilewise_cpu_tests PRIVATE amx_model.cpp)
  set_source_files_properties(amx_model.cpp PROPERTIES COMPILE_OPTIONS "${amx_flags}")
endif()

if(NOT SANITIZE)  # The sanitizers add start-up code of their own.
  add_test(NAME tilewise_cpu_symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
    "-DOBJECTS=$<TARGET_OBJECTS:tilewise>" -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
endif()
