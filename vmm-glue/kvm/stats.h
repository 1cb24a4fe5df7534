/* KVM's counters. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Of the VM or vCPU @fd. False if it has none called @name, or it cannot be read. */
bool stats_read(int fd, const char *name, uint64_t *value);
