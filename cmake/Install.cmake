# What `cmake --install` puts in place for find_package(tilewise).

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tilewise)

install(TARGETS tilewise EXPORT tilewise-targets)
install(DIRECTORY include/tilewise TYPE INCLUDE)
install(EXPORT tilewise-targets NAMESPACE tilewise:: DESTINATION ${package_folder})
write_basic_package_version_file(tilewise-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/tilewise-config.cmake ${PROJECT_BINARY_DIR}/tilewise-config-version.cmake
  DESTINATION ${package_folder})
