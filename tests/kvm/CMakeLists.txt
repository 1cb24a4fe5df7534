# These run the example guest on /dev/kvm, over a real mount.
if(NOT LAYERFS_X86_64)
  layerfs_test(kvm/all echo "SKIPPED kvm: the example guest is for x86-64 (optional)")
  set_tests_properties(kvm/all PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)
  return()
endif()

add_library(kvm_rig STATIC rig.c)
target_link_libraries(kvm_rig PUBLIC example_vmm example_scratch_mount test_fixtures)
add_dependencies(kvm_rig layerfs_program)

foreach(topic bad_pages generations kernels quirk refusals sharing snapshots state)
  add_executable(kvm_${topic} ${topic}.c)
  target_link_libraries(kvm_${topic} PRIVATE kvm_rig)
  layerfs_test(kvm/${topic} kvm_${topic})
  set_tests_properties(kvm/${topic} PROPERTIES LABELS kvm)
endforeach()
target_link_options(kvm_kernels PRIVATE LINKER:--wrap=ioctl)
target_link_options(kvm_quirk PRIVATE LINKER:--wrap=ioctl)

add_executable(vm_watch vm_watch.c)
target_link_libraries(vm_watch PRIVATE kvm_rig)
