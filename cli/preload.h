/* The library that composes the mappings of a program that we start. */
#pragma once

#include "support/error.h"

/* Sets the environment. Fails if that will not reach @program, though it may reach its children. */
int preload_for(const char *program, struct layerfs_error *err);
