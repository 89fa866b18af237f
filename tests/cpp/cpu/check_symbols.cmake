# Each instruction set's object must export its table and no other code. The linker keeps just one
# copy of an inline function, and an AVX-512 copy would crash every other processor.
list(FILTER OBJECTS INCLUDE REGEX "/isa/")
if(NOT OBJECTS)
  message(FATAL_ERROR "Found no instruction set's object")
endif()
foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${NM} --demangle --defined-only ${object}
    OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " [TW] [^\n]*| t _GLOBAL__sub_I[^\n]*" code "${symbols}")
  if(NOT code MATCHES "^ T tilewise::cpu::[a-z0-9_]+_kernels\\(\\)$")
    message(FATAL_ERROR "${object} shares code, or runs some at start-up: ${code}")
  endif()
endforeach()
