// How the code uses a processor's vector instructions. No result depends on any of it.
// A build with -DCONFORMAL_PLAIN_LOOPS uses no compiler extension, as under MSVC.
#pragma once

#include <cstdint>  // Defines __GLIBC__.

#if !defined(CONFORMAL_PLAIN_LOOPS) && (__clang_major__ >= 14 || (__GNUC__ >= 12 && !defined(__clang__)))
#define CONFORMAL_VECTOR_TYPES
#endif

// Compiles a function for several instruction sets; the loader picks the best one that the processor has.
// Clang takes neither a template nor `flatten` there, so what such a function calls is marked CONFORMAL_INLINED.
#if !defined(CONFORMAL_VECTOR_TYPES) || !defined(__x86_64__) || !defined(__GLIBC__)
#define CONFORMAL_VECTORISED
#elif __clang_major__ > 14 && !defined(CONFORMAL_NO_CONSTRUCTOR_ALIASES)
// The clones would not link without the option that CMakeLists.txt gives along with this macro.
#define CONFORMAL_VECTORISED
#elif defined(__clang__)
#define CONFORMAL_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define CONFORMAL_VECTORISED __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#endif

#if defined(CONFORMAL_VECTOR_TYPES)
#define CONFORMAL_INLINED __attribute__((always_inline)) inline
#else
#define CONFORMAL_INLINED inline
#endif
