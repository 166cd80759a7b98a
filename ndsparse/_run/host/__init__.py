"""Running an operation on concrete arrays without compiling it."""
