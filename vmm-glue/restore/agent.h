/* QEMU's guest agent, through which a restored guest learns the time. */
#pragma once

#include "vmm-glue/capture/qmp.h"
#include "vmm-glue/restore/command_line.h"

/* Does nothing unless the guest has opened the agent's port, and that is a socket that is free. */
int agent_set_time(struct qmp *qmp, const struct command_line *line, struct layerfs_error *err);
