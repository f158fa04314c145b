cmake_minimum_required(VERSION 3.20)
project(lockstep_kernels LANGUAGES NONE)
