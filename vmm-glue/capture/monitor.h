/* The Unix socket on which a VMM takes commands. Calls return 0 or a negative errno. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "support/array.h"

/* A command may have to flush disks. */
#define MONITOR_REPLY_SECONDS 120

struct monitor {
	char *path;
	int fd;
	/* Who sent the last bytes, as this process numbers it; 0 outside of our PID namespace. */
	pid_t pid;
	ARRAY(char) unread;
	bool is_patient; /* it heeds no deadline */
};

/* Close @monitor also after a failure. */
int monitor_connect(struct monitor *monitor, const char *path);
/* The same, for a VMM that is going to inherit @theirs. Messages call it @name. */
int monitor_pair(struct monitor *monitor, const char *name, int *theirs);
void monitor_close(struct monitor *monitor);

/* @fd goes along, unless it is negative. Safe after fork(). */
int monitor_send(const struct monitor *monitor, const char *request, int fd);

uint64_t monitor_deadline(unsigned seconds);
/* Adds to the unread bytes, after which there is a NUL. A signal does not end the wait. */
int monitor_receive(struct monitor *monitor, uint64_t deadline);
void monitor_consume(struct monitor *monitor, size_t len);
