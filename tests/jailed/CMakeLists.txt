# Static, as Firecracker is, and so without a sanitizer.
add_executable(jailed_vmm jailed_vmm.c)
target_compile_options(jailed_vmm PRIVATE -fno-sanitize=all)
target_link_options(jailed_vmm PRIVATE -fno-sanitize=all -static)
target_link_libraries(jailed_vmm PRIVATE Threads::Threads)
