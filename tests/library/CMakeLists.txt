# These reach layerfs through the shared libraries alone, as a user's program does.
add_compile_options(-Wno-missing-field-initializers)
add_executable(test_admin_calls admin_calls.c ../fixtures/fixture.c)
set_target_properties(test_admin_calls PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(test_admin_calls PRIVATE layerfs_admin layerfs layerfs_support PkgConfig::CMOCKA)
add_dependencies(test_admin_calls layerfs_program)
layerfs_test(library/test_admin_calls test_admin_calls)
