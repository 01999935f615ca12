# Lies in a Python environment's share/cmake/bandattn, and leads to the package in site-packages.
# A wheel serves many versions of Python, so it cannot know that folder's name.
file(GLOB bandattn_configs
     ${CMAKE_CURRENT_LIST_DIR}/../../../lib*/python*/*-packages/bandattn/cmake/bandattn-config.cmake
     ${CMAKE_CURRENT_LIST_DIR}/../../../*/site-packages/bandattn/cmake/bandattn-config.cmake)
if(bandattn_configs)
  list(GET bandattn_configs 0 bandattn_config)
  include(${bandattn_config})
else()
  set(bandattn_FOUND FALSE)
  set(bandattn_NOT_FOUND_MESSAGE "set bandattn_DIR to the folder that `bandattn info` lists as cmake")
endif()
