find_package(GTest REQUIRED)
find_package(OpenMP REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tilewise_tests ${test_sources})
target_link_libraries(tilewise_tests PRIVATE
  tilewise tilewise_internals GTest::gmock GTest::gtest_main OpenMP::OpenMP_CXX)
# GoogleTest's macros are slow to optimise.
target_compile_options(tilewise_tests PRIVATE -O1)
set_target_properties(tilewise_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_test(NAME tilewise_tests COMMAND tilewise_tests)
