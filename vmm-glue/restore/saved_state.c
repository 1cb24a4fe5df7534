#include "vmm-glue/restore/saved_state.h"

#include <endian.h>
#include <fcntl.h>

#include <layerfs/vmm.h>

#include "support/io.h"
#include "vmm-glue/capture/qemu_state.h"

#define SECTION_CONFIGURATION 0x07
#define FIRST_SECTION_BYTES 5 /* its kind, and its number or the length of a name */
#define RECORD_LIMIT (64 * KIB)

int saved_state_read(struct saved_state *state, const char *folder, struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("%s/" LAYERFS_STATE_FILE, folder);
	int ret = path ? read_whole_file(AT_FDCWD, path, STREAM_LIMIT, &state->bytes, &state->len)
		       : -ENOMEM;
	const size_t tail = MIN(state->len, RECORD_LIMIT);
	const char *section;
	uint32_t number;

	if (ret < 0)
		return error_cause(err, ret, "cannot read %s/" LAYERFS_STATE_FILE, folder);
	if (state->len < STREAM_HEADER_BYTES + FIRST_SECTION_BYTES ||
	    memcmp(state->bytes, STREAM_HEADER, STREAM_HEADER_BYTES) != 0)
		return error_set(err, -EINVAL, "%s is not a snapshot of QEMU", folder);
	section = state->bytes + STREAM_HEADER_BYTES;
	memcpy(&number, section + 1, sizeof(number));
	number = be32toh(number);
	state->has_configuration = *section == SECTION_CONFIGURATION;
	state->is_migration =
		state->has_configuration || (*section == SECTION_START && number != OWN_SECTION);
	state->record = qemu_record_find(state->bytes + state->len - tail, tail);
	if (state->has_configuration)
		snprintf(state->machine, MIN(sizeof(state->machine), (size_t)number + 1), "%s",
			 section + FIRST_SECTION_BYTES);
	else
		snprintf(state->machine, sizeof(state->machine), "%s",
			 qmp_text(state->record, "machine"));
	return 0;
}

void saved_state_free(struct saved_state *state)
{
	json_decref(state->record);
	free(state->bytes);
}
