/*
 * How a restore has the preloaded library put a snapshot in place of QEMU's anonymous RAM. The
 * value is "SIZE,SIZE,/PATH": the next fixed mappings of those sizes get the file's parts, in that
 * order.
 */
#pragma once

#define RAM_VARIABLE "LAYERFS_RAM"
