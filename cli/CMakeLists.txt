file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/main\\.c$")
file(GLOB command_sources CONFIGURE_DEPENDS commands/*.c)

# commands/NAME.c defines NAME_command.
list(TRANSFORM command_sources REPLACE "^.*/([^/]*)\\.c$" "\\1_command" OUTPUT_VARIABLE symbols)
list(JOIN symbols ", " command_names)
list(JOIN symbols ", &" command_addresses)
configure_file(commands.c.in commands.c @ONLY)

get_property(parts GLOBAL PROPERTY LAYERFS_PARTS)
add_library(layerfs_commands STATIC ${sources} ${command_sources} ${CMAKE_CURRENT_BINARY_DIR}/commands.c)
target_link_libraries(layerfs_commands PUBLIC ${parts})

add_executable(layerfs_program main.c)
set_target_properties(layerfs_program PROPERTIES OUTPUT_NAME layerfs)
target_link_libraries(layerfs_program PRIVATE layerfs_commands)
install(TARGETS layerfs_program)

add_subdirectory(manual)
