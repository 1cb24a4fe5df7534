/* The numbers of mounts, and their text format for Prometheus. */
#pragma once

#include <layerfs/mount.h>

#define LATENCY_COUNT "read_latency_us_count"
#define LATENCY_SUM "read_latency_us_sum"

/* 0 if @mount has no such counter. */
uint64_t counter_value(const struct layerfs_mount_info *mount, const char *key);
/* The RAM that the mappers see, over the RAM that they take with each page counted once. */
double sharing_factor(const struct layerfs_usage *usage);

/* Without mounts, it gives the size of @store, or of the default one. */
void metrics_print(const struct layerfs_mount_info *first, size_t count, const char *store);
