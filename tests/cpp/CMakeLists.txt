if(NOT TILEWISE_CUDA OR NOT TILEWISE_INSTALL)
  message(FATAL_ERROR "The tests need TILEWISE_CUDA and TILEWISE_INSTALL, though no GPU.")
endif()

include(Examples.cmake)

find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock)
  if(NOT TILEWISE_FETCH_GOOGLETEST)
    message(WARNING "GoogleTest is not installed and may not be downloaded: its tests are skipped.")
    add_test(NAME tilewise_tests COMMAND ${CMAKE_COMMAND} -E false)
    set_tests_properties(tilewise_tests PROPERTIES SKIP_RETURN_CODE 1)
    return()
  endif()
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest OVERRIDE_FIND_PACKAGE
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(GTest)
endif()
find_package(OpenMP REQUIRED)

# With no toolkit, the tests find NVRTC in the wheels that PyTorch brought.
list(APPEND CMAKE_BUILD_RPATH ${wheel_libraries})

function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE
    tilewise tilewise_internals GTest::gmock GTest::gtest_main OpenMP::OpenMP_CXX)
  # GoogleTest's macros are slow to optimise. An overflow in the rules stops the test.
  target_compile_options(${name} PRIVATE
    -O1 -fsanitize=signed-integer-overflow -fsanitize-undefined-trap-on-error)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_test_program(tilewise_tests ${test_sources})
precompile_headers(tilewise_tests <gmock/gmock.h> <gtest/gtest.h>)

# A program that links this libcuda.so.1 never meets the real one.
add_library(fake_driver SHARED runtime/fake_driver.cpp)
target_link_libraries(fake_driver PRIVATE tilewise_internals)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
add_test_program(tilewise_runtime_tests runtime/runtime_test.cpp runtime/two_gpus_test.cpp)
target_link_libraries(tilewise_runtime_tests PRIVATE fake_driver)
# Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH.
target_link_options(tilewise_runtime_tests PRIVATE LINKER:--disable-new-dtags)

add_subdirectory(cpu)
