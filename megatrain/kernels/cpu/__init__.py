"""C++ and allocator tuning for the CPU."""
