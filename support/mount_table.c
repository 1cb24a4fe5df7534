#include "support/mount_table.h"

#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/proc.h"

#define LAYERFS_TYPE " - fuse.layerfs "

int mount_table_read(pid_t pid, char **table)
{
	return proc_read(pid, "mountinfo", table, NULL);
}

/* The table has blanks and backslashes as three octal digits. */
static char *unescape(char *text)
{
	char *out = text;

	for (const char *in = text; *in; in++) {
		if (*in == '\\' && strspn(in + 1, "01234567") >= 3) {
			*out++ = (char)((in[1] - '0') << 6 | (in[2] - '0') << 3 | (in[3] - '0'));
			in += 3;
		} else {
			*out++ = *in;
		}
	}
	*out = '\0';
	return text;
}

/* A line reads "ID PARENT MAJOR:MINOR ROOT PATH ... - TYPE SOURCE ...". */
bool mount_table_next(char **rest, struct mount_entry *entry)
{
	char *line = strsep(rest, "\n"), *fields[5], *minor, *source;
	unsigned long major;

	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		fields[i] = strsep(&line, " ");
	if (!line)
		return false;
	major = strtoul(fields[2], &minor, 10);
	entry->device = makedev((unsigned)major, (unsigned)strtoul(minor + 1, NULL, 10));
	entry->root = unescape(fields[3]);
	entry->path = unescape(fields[4]);
	source = strstr(line, LAYERFS_TYPE);
	entry->is_layerfs = source;
	entry->store = NULL;
	if (source) {
		source += strlen(LAYERFS_TYPE);
		entry->store = unescape(strsep(&source, " "));
	}
	return true;
}

int mount_table_store(dev_t device, char **store)
{
	CLEANUP(freep) char *table = NULL;
	struct mount_entry entry;
	int ret = mount_table_read(0, &table);

	for (char *rest = table; ret == 0 && mount_table_next(&rest, &entry);) {
		if (entry.is_layerfs && entry.device == device) {
			*store = strdup(entry.store);
			return *store ? 0 : -ENOMEM;
		}
	}
	return ret ?: -ENOENT;
}
