"""The CPU back end: LLVM code generation, the thread pool and the native plan runner."""
