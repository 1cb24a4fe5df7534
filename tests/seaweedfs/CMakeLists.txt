layerfs_test(seaweedfs/s3 python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_s3.py)
layerfs_test(seaweedfs/encrypted python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/test_encrypted.py)
set_tests_properties(seaweedfs/s3 seaweedfs/encrypted
  PROPERTIES SKIP_REGULAR_EXPRESSION "weed is not installed")
