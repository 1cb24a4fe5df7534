#include "vmm-glue/capture/firecracker_disks.h"

#include <jansson.h>
#include <sys/random.h>

#include "support/bytes.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/text.h"
#include "vmm-glue/capture/driver.h"

#define CRC_BYTES 8
#define CRC_POLYNOMIAL UINT64_C(0x95ac9329ac4bc9b5) /* Jones's, reflected */
#define NAME_BYTES 16
#define NULL_DEVICE "/dev/null"

static uint64_t crc64(const char *bytes, size_t len)
{
	uint64_t crc = 0;

	for (size_t i = 0; i < len; i++) {
		crc ^= (uint8_t)bytes[i];
		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? CRC_POLYNOMIAL : 0);
	}
	return crc;
}

/* The state's encoding changes between versions, but a string of the same length fits in all. */
static void put_padded(char *path, size_t len, const char *name)
{
	const size_t padding = len - strlen(name);

	memset(path, '/', padding);
	if (padding > 0 && *name != '/')
		*path = '.';
	memcpy(path + padding, name, len - padding);
}

/* A jail has no /dev/null, and some paths are shorter. */
static int replace_path(struct stand_ins *stand_ins, pid_t pid, char *path, size_t len)
{
	const size_t name_len = len < NAME_BYTES + 2 ? len : NAME_BYTES;
	uint8_t random[NAME_BYTES];
	char name[2 * NAME_BYTES + 1];
	int ret = array_reserve(&stand_ins->files, 1);

	if (len >= strlen(NULL_DEVICE) &&
	    access(proc_path(pid, "root" NULL_DEVICE).text, F_OK) == 0) {
		put_padded(path, len, NULL_DEVICE);
		return 0;
	}
	if (ret < 0 || getrandom(random, sizeof(random), 0) < 0)
		return ret ?: negative_errno();
	hex_encode(name, random, sizeof(random));
	name[name_len] = '\0';
	ret = scratch_file_create(&stand_ins->files.items[stand_ins->files.count], pid, ".", name);
	if (ret == 0) {
		stand_ins->files.count++;
		put_padded(path, len, name);
	}
	return ret;
}

/* A path that is part of another string too stays. Its file is then opened, but not written. */
static int replace_paths(struct stand_ins *stand_ins, json_t *drives, pid_t pid, char *state,
			 size_t len)
{
	const char *id;
	json_t *value;
	int ret = 0;

	/* In each round, a path that had another within it. */
	for (size_t round = json_object_size(drives); round > 0; round--) {
		json_object_foreach (drives, id, value) {
			const char *path = json_string_value(value) ?: "";
			char *at = *path ? memmem(state, len, path, strlen(path)) : NULL;

			if (ret == 0 && at &&
			    !memmem(at + 1, len - (size_t)(at + 1 - state), path, strlen(path)))
				ret = replace_path(stand_ins, pid, at, strlen(path));
		}
	}
	return ret;
}

/* Without the record of a capture, or in a state of another form, the paths stay. */
int stand_ins_make(struct stand_ins *stand_ins, pid_t pid, const char *folder, int state_fd,
		   struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("%s/" LAYERFS_STATE_FILE, folder);
	CLEANUP(freep) char *record = string_format("%s/" DRIVES_FILE, folder);
	json_auto_t *drives = record ? json_load_file(record, 0, NULL) : NULL;
	CLEANUP(freep) char *state = NULL;
	size_t len = 0;
	int ret = path ? read_whole_file(AT_FDCWD, path, STATE_LIMIT, &state, &len) : -ENOMEM;
	const size_t body = len > CRC_BYTES ? len - CRC_BYTES : 0;

	if (ret == 0 && body > 0 &&
	    load_le((uint8_t *)state + body, CRC_BYTES) == crc64(state, body)) {
		ret = replace_paths(stand_ins, drives, pid, state, body);
		store_le((uint8_t *)state + body, CRC_BYTES, crc64(state, body));
	}
	if (ret == 0)
		ret = write_all(state_fd, state, len);
	if (ret < 0)
		return error_cause(err, ret, "cannot prepare the state in %s for process %d",
				   folder, pid);
	return 0;
}

void stand_ins_remove(struct stand_ins *stand_ins)
{
	for (size_t i = 0; i < stand_ins->files.count; i++)
		scratch_file_remove(&stand_ins->files.items[i]);
	free(stand_ins->files.items);
}
