# The examples link the shared library and see its public headers alone, as a user's program does.
set_property(DIRECTORY PROPERTY INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/include)

add_executable(edit_memory edit_memory.c)
target_link_libraries(edit_memory PRIVATE layerfs)

add_executable(pull_and_mount pull_and_mount.c)
target_link_libraries(pull_and_mount PRIVATE layerfs_admin)

if(NOT LAYERFS_X86_64)
  return()
endif()

# The guest has no libc, so none of the project's or the packager's flags may reach it.
set(guest_image ${CMAKE_CURRENT_BINARY_DIR}/guest.bin)
add_custom_command(OUTPUT ${guest_image}
  COMMAND ${CMAKE_C_COMPILER} -std=gnu11 -O2 -Wall -Wextra -ffreestanding -fno-pic
    -fno-stack-protector -fcf-protection=none -mno-red-zone -mgeneral-regs-only
    -c ${CMAKE_CURRENT_SOURCE_DIR}/guest/guest.c -o guest.o
  COMMAND ${CMAKE_LINKER} -T ${CMAKE_CURRENT_SOURCE_DIR}/guest/guest.ld guest.o -o ${guest_image}
  DEPENDS guest/guest.c guest/guest.h guest/guest.ld
  VERBATIM)

add_library(example_vmm STATIC vmm/boot.c vmm/vmm.c ${guest_image})
set_source_files_properties(vmm/boot.c PROPERTIES
  OBJECT_DEPENDS ${guest_image} COMPILE_DEFINITIONS GUEST_IMAGE_FILE="${guest_image}")

add_library(example_scratch_mount STATIC scratch_mount.c)

add_executable(clones clones.c)
target_link_libraries(clones PRIVATE example_vmm example_scratch_mount layerfs)
add_dependencies(clones layerfs_program)
