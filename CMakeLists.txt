cmake_minimum_required(VERSION 3.21...4.1)
project(conformal_torch LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Builds conformal_torch/<package>/native/bindings.cpp as conformal_torch.<package>.<name>.
function(add_extension package name)
  nanobind_add_module(${name} NOMINSIZE conformal_torch/${package}/native/bindings.cpp)
  target_include_directories(${name} PRIVATE conformal_torch/native)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  if(NOT MSVC)
    # Without implicit fused multiply-adds, every processor computes the same scores to the last bit.
    target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16 AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # Clang compiles a function's clones after it has resolved these aliases, and so leaves their constructors undefined.
    target_compile_options(${name} PRIVATE "SHELL:-Xclang -mno-constructor-aliases" -DCONFORMAL_NO_CONSTRUCTOR_ALIASES)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION conformal_torch/${package} COMPONENT ${name})
endfunction()

add_extension(labelsets _search)
add_extension(labelsets/learned _catalogue)
add_extension(regression _neighbors)
