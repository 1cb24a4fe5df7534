/* Makes the machine on QEMU's command line the snapshot's: its type, its RAM and its identity. */
#pragma once

#include "vmm-glue/restore/command_line.h"
#include "vmm-glue/restore/origin.h"
#include "vmm-glue/restore/saved_state.h"

/* The type that @line asks for. */
const char *machine_type(const struct command_line *line);
/* Whether a guest of that @type finds a vmgenid device. */
bool machine_announces_generation(const char *type);

void machine_adapt(struct command_line *line, const struct saved_state *state);
/* Sets @ram to the value of RAM_VARIABLE that goes with it. The caller frees that. */
int machine_supply_ram(struct command_line *line, const struct origin *origin,
		       const struct saved_state *state, char **ram, struct layerfs_error *err);
