# Builds and runs examples/cpp in the two ways that users do.

function(add_consumer_test name source)
  add_test(NAME ${name} COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${source} ${CMAKE_CURRENT_BINARY_DIR}/${name}
    --build-generator ${CMAKE_GENERATOR} --build-noclean
    --build-options -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} ${ARGN}
    --test-command ${CMAKE_CTEST_COMMAND} --output-on-failure --no-tests=error)
endfunction()

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_consumer_test(find_package ${PROJECT_SOURCE_DIR}/examples/cpp -DCMAKE_PREFIX_PATH=${prefix})
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(find_package PROPERTIES FIXTURES_REQUIRED installed)

add_consumer_test(add_subdirectory ${CMAKE_CURRENT_SOURCE_DIR}/vendored)
