layerfs_test(seaweedfs/s3 python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_s3.py)
set_tests_properties(seaweedfs/s3 PROPERTIES SKIP_REGULAR_EXPRESSION "weed is not installed")
