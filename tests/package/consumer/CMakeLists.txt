cmake_minimum_required(VERSION 3.21)
project(consumer C)
find_package(bandattn 0.1 REQUIRED)
add_executable(shared main.c)
target_link_libraries(shared PRIVATE bandattn::bandattn)
if(TARGET bandattn::static) # a wheel has only the shared library
  add_executable(static main.c)
  target_link_libraries(static PRIVATE bandattn::static)
endif()
