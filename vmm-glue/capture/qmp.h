/* A client of QEMU's machine protocol, on a Unix socket. */
#pragma once

#include <jansson.h>
#include <string.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "vmm-glue/capture/monitor.h"

struct qmp {
	struct monitor *monitor;
	unsigned resumes; /* how often QEMU has reported that the guest runs again */
	json_int_t last_id;
};

int qmp_connect(struct qmp *qmp, const char *path, struct layerfs_error *err);
/* The same, for a monitor that is connected. */
int qmp_begin(struct qmp *qmp, struct layerfs_error *err);

/*
 * Runs @command and waits for its @result, which may be NULL. Takes @arguments, which may be NULL
 * too. A signal does not end the wait. -EREMOTEIO if QEMU refuses.
 */
int qmp_call(struct qmp *qmp, const char *command, json_t *arguments, json_t **result,
	     struct layerfs_error *err);
/* The same for a command without arguments that takes the descriptor @fd. */
int qmp_call_with_fd(struct qmp *qmp, const char *command, int fd, json_t **result,
		     struct layerfs_error *err);
/* Runs a command of the human monitor. The caller frees @output. */
int qmp_ask_human(struct qmp *qmp, const char *command, char **output, struct layerfs_error *err);

/* The string @key of @object, or "" if there is none. */
const char *qmp_text(const json_t *object, const char *key);
