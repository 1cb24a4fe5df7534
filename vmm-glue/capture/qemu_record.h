/*
 * What a restore must know of the machine that QEMU's state came from, as a JSON object:
 *
 *	"machine"	its type, with the version
 *	"cpu", "cpus"	their model and number
 *	"features"	the CPU's feature words
 *	"ram"		[{"id", "size"}]: the backends, in their order in the memory file
 *	"devices"	the types of those that -device made
 *
 * It ends the state, where a migration has a description that QEMU passes over.
 */
#pragma once

#include "vmm-glue/capture/qemu_machine.h"

#define QEMU_RECORD_START "{\"machine\":"
#define QEMU_RECORD_SECTION 0x06 /* this byte and a length of four come before it */

/* The caller releases @record. */
int qemu_record_make(struct qmp *qmp, const struct qemu_machine *machine, json_t **record,
		     struct layerfs_error *err);
/* From the last @len bytes of a state. NULL if it has none. */
json_t *qemu_record_find(const char *tail, size_t len);
size_t qemu_record_count_devices(const json_t *record, const char *type);
/* Fails, with the difference, unless a guest of @saved can go on in the machine @now. */
int qemu_record_check(const json_t *saved, const json_t *now, struct layerfs_error *err);
