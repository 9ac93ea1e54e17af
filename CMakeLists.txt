cmake_minimum_required(VERSION 3.20)
project(expertmesh LANGUAGES CXX)

option(EXPERTMESH_NATIVE_TESTS "Build the tests in tests/native, and not the Python module" OFF)
option(EXPERTMESH_EMULATE_AVX512 "Build that tier over SIMDe, to test it on a CPU without it" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Only the fused multiply-adds that the source spells out: results must not depend on the compiler.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
include_directories(native)
find_package(Threads REQUIRED)

add_library(runtime STATIC native/runtime/mailbox.cpp native/runtime/pool.cpp)
target_link_libraries(runtime PUBLIC Threads::Threads)

add_library(engine STATIC
  native/operators/attention.cpp
  native/operators/dense.cpp
  native/operators/experts.cpp
  native/operators/routing.cpp
  native/operators/sampling.cpp
  native/runtime/tiers.cpp)
target_link_libraries(engine PUBLIC runtime)

# Compiles the kernels over native/simd/<primitives>.h, with the remaining arguments as compiler flags.
function(add_tier name primitives)
  add_library(tier_${name} OBJECT native/kernels/tier.cpp)
  target_compile_options(tier_${name} PRIVATE ${ARGN})
  target_compile_definitions(tier_${name} PRIVATE
    EXPERTMESH_TIER=${name} EXPERTMESH_TIER_NAME="${name}" EXPERTMESH_TIER_HEADER="simd/${primitives}.h")
  target_sources(engine PRIVATE $<TARGET_OBJECTS:tier_${name}>)
endfunction()

add_tier(portable portable $<$<CONFIG:Release>:-O2>)  # -O3 takes minutes over it
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  if(EXPERTMESH_EMULATE_AVX512)
    add_compile_definitions(EXPERTMESH_EMULATE_AVX512)
    set(AVX512 -w -include ${PROJECT_SOURCE_DIR}/tests/native/emulated_avx512.h)
  else()
    # GCC 12 warns about its own AVX-512 headers.
    set(AVX512 -mavx512f -mavx512bw -mavx512vnni "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
    set(BF16 -mavx512bf16)
  endif()
  add_tier(avx2 avx2 ${AVX2})
  add_tier(avx512 avx512 ${AVX2} ${AVX512})
  add_tier(avx512_bf16 avx512 ${AVX2} ${AVX512} ${BF16} -DEXPERTMESH_BFLOAT_DOTS)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_tier(neon neon -march=armv8-a)
  add_tier(neon_dot neon -march=armv8.2-a+dotprod)
endif()

if(EXPERTMESH_NATIVE_TESTS)
  add_executable(operators_test tests/native/operators_test.cpp)
  target_link_libraries(operators_test PRIVATE engine)
  add_executable(runtime_test tests/native/runtime_test.cpp)
  target_link_libraries(runtime_test PRIVATE runtime)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS
  native/bindings/mailboxes.cpp
  native/bindings/module.cpp
  native/bindings/operators.cpp)
target_link_libraries(_native PRIVATE engine)
install(TARGETS _native DESTINATION expertmesh)
