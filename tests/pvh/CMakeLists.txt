# A guest for real VMMs. It has no libc, so none of the project's or the packager's flags may reach it.
if(LAYERFS_X86_64)
  set(guest ${PROJECT_BINARY_DIR}/tests/pvh_guest)
  add_custom_command(OUTPUT ${guest}
    COMMAND ${CMAKE_C_COMPILER} -std=gnu11 -O2 -Wall -Wextra -ffreestanding -fno-pic -no-pie -static
      -nostdlib -fno-stack-protector -fcf-protection=none -mgeneral-regs-only
      -Wl,-Ttext-segment=0x200000,--build-id=none,-z,noexecstack
      ${CMAKE_CURRENT_SOURCE_DIR}/start.S ${CMAKE_CURRENT_SOURCE_DIR}/guest.c -o ${guest}
    DEPENDS start.S guest.c
    VERBATIM)
  add_custom_target(pvh_guest_image ALL DEPENDS ${guest})
endif()
