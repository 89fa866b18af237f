find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(tilewise PRIVATE OpenMP::OpenMP_CXX)

file(GLOB cpu_sources CONFIGURE_DEPENDS *.cpp)
target_sources(tilewise PRIVATE ${cpu_sources})
# Exceptions are masked during a call. Knowing that, the compiler can vectorise loops that branch.
set_source_files_properties(${cpu_sources} TARGET_DIRECTORY tilewise PROPERTIES
  COMPILE_OPTIONS -fno-trapping-math)

# Micro-kernels are optimised in every build type, so that what they share with the rest of the
# library is inlined and no copy of it needs their instructions. They fuse only where they say so.
if(NOT DEFINED TILEWISE_KERNEL_OPTIMISATION)  # Builds that only test can do with less.
  set(TILEWISE_KERNEL_OPTIMISATION -O2)
endif()
set(TILEWISE_KERNEL_FLAGS ${TILEWISE_KERNEL_OPTIMISATION}
    -ffp-contract=off -fno-math-errno -fno-trapping-math -Wno-psabi
    # GCC 12 warns about the undefined operands inside its own intrinsics.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
function(add_instruction_set name)
  target_sources(tilewise PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp TARGET_DIRECTORY tilewise PROPERTIES
    COMPILE_OPTIONS "${TILEWISE_KERNEL_FLAGS};${ARGN}" SKIP_PRECOMPILE_HEADERS ON)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprfchw)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
  add_instruction_set(amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()
