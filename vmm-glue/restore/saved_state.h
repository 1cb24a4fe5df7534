/* A snapshot's state file, and what it tells of the QEMU that wrote it. */
#pragma once

#include "vmm-glue/capture/qemu_record.h"

/* Zeroed, it is empty. Release it with saved_state_free(), also after a failure. */
struct saved_state {
	char *bytes;
	size_t len;
	json_t *record;		/* NULL if it has none */
	char machine[64];	/* its type; "" if it does not tell */
	bool is_migration;	/* by x-ignore-shared, not by a capture */
	bool has_configuration; /* the section that a migration usually begins with */
};

int saved_state_read(struct saved_state *state, const char *folder, struct layerfs_error *err);
void saved_state_free(struct saved_state *state);
