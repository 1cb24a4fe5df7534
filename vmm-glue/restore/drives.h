/* Puts a clone's disks in place of the drives on QEMU's command line. */
#pragma once

#include "vmm-glue/restore/command_line.h"
#include "vmm-glue/restore/origin.h"

/*
 * Fails if the snapshot has a disk for which there is no drive. Any other writable drive gets a
 * temporary overlay. @machine is the machine's type, on which the IDs of drives depend.
 */
int drives_replace(struct command_line *line, const struct origin *origin, const char *machine,
		   struct layerfs_error *err);
