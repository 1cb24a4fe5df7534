# layerfs_library(TARGET NAME)
#
# libNAME.so, which exports what dist/NAME.map lists.
function(layerfs_library target name)
  set(map ${PROJECT_SOURCE_DIR}/dist/${name}.map)
  add_library(${target} SHARED)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} EXPORT_NAME ${name}
    VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS "${map};${PROJECT_BINARY_DIR}/${name}.rsp")
  # nodelete: threads that outlive a dlclose() still run the library's destructors.
  target_link_options(${target} PRIVATE -Wl,--as-needed -Wl,-z,nodelete -Wl,--version-script=${map}
    -Wl,@${PROJECT_BINARY_DIR}/${name}.rsp)
  if(NOT LAYERFS_SANITIZE)
    target_link_options(${target} PRIVATE -Wl,--no-undefined)
  endif()
  add_dependencies(${target} private_symbols)
endfunction()

# layerfs_part(NAME [SHARED] [USES library...] [FOLDERS subfolder...] [EXCLUDE file...])
#
# Builds the C files of the current folder and of FOLDERS as the static library layerfs_NAME, for
# the program and the tests. They also go into liblayerfs.so with SHARED, and else into
# liblayerfs-admin.so.
function(layerfs_part name)
  cmake_parse_arguments(PART "SHARED" "" "USES;FOLDERS;EXCLUDE" ${ARGN})
  list(TRANSFORM PART_FOLDERS APPEND /*.c)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c ${PART_FOLDERS})
  list(REMOVE_ITEM sources "" ${PART_EXCLUDE})

  add_library(layerfs_${name}_objects OBJECT ${sources})
  target_link_libraries(layerfs_${name}_objects PRIVATE ${PART_USES})
  add_library(layerfs_${name} STATIC $<TARGET_OBJECTS:layerfs_${name}_objects>)
  target_link_libraries(layerfs_${name} PUBLIC ${PART_USES})
  set_property(GLOBAL APPEND PROPERTY LAYERFS_PARTS layerfs_${name})

  set(library layerfs_admin)
  if(PART_SHARED)
    set(library layerfs)
    # The linker gives no exported second name to a hidden symbol. The map hides the first.
    set_target_properties(layerfs_${name}_objects PROPERTIES C_VISIBILITY_PRESET default)
    target_compile_options(layerfs_${name}_objects PRIVATE -fno-semantic-interposition)
  endif()
  list(FILTER PART_USES EXCLUDE REGEX "^layerfs_")
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:layerfs_${name}_objects>)
  foreach(user ${library} layerfs_admin)
    target_link_libraries(${user} PRIVATE ${PART_USES})
  endforeach()
  set_property(GLOBAL APPEND PROPERTY ${library}_ARCHIVES $<TARGET_FILE:layerfs_${name}>)
endfunction()

# Call it after the last part.
function(layerfs_share_private_symbols)
  get_property(core GLOBAL PROPERTY layerfs_ARCHIVES)
  get_property(admin GLOBAL PROPERTY layerfs_admin_ARCHIVES)
  set(script ${PROJECT_SOURCE_DIR}/cmake/private-symbols.sh)
  add_custom_command(OUTPUT layerfs.rsp layerfs-admin.rsp
    COMMAND ${CMAKE_COMMAND} -E env NM=${CMAKE_NM} sh ${script} ${core} -- ${admin}
    DEPENDS ${script} ${core} ${admin} VERBATIM)
  add_custom_target(private_symbols DEPENDS layerfs.rsp layerfs-admin.rsp)
endfunction()
