/*
 * xen-save-devices-state needs no Xen, and is the one command that saves the devices without any
 * RAM. That leaves out the firmware too, which QEMU does not load when it awaits a migration:
 * microvm's guests can write to it, and q35's cannot reboot without it. So it is put into the
 * stream, as the pages of a migration would be.
 */
#include "vmm-glue/capture/qemu_state.h"

#include <endian.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "support/io.h"
#include "support/proc.h"
#include "vmm-glue/process/pages.h"

#define STREAM_HEADER "QEVM\0\0\0\3"
#define STREAM_HEADER_BYTES (sizeof(STREAM_HEADER) - 1)
#define STREAM_LIMIT (1 * GIB)
#define SECTION_START 0x01
#define SECTION_FOOTER 0x7e
/* A footer, with its section's number, and the byte that ends the stream. */
#define STREAM_TAIL_BYTES 6

#define RAM_VERSION 4
#define RAM_PAGE 0x08
#define RAM_END 0x10

int qemu_state_prepare(struct qemu_state *state, struct qmp *qmp, struct layerfs_error *err)
{
	json_auto_t *added = NULL;
	CLEANUP(closep) int write_only = -1;
	int ret;

	*state = (struct qemu_state){ qmp, memfd_create("qemu-state", MFD_CLOEXEC), .fdset = -1 };
	/* QEMU picks a descriptor only if its access mode is the very one that it asks for. */
	if (state->fd >= 0)
		write_only = open(descriptor_link(state->fd).text, O_WRONLY | O_CLOEXEC);
	if (write_only < 0)
		return error_errno(err, "cannot make a file for the devices' state");
	ret = qmp_call_with_fd(qmp, "add-fd", write_only, &added, err);
	if (ret == -EREMOTEIO)
		return error_context(err, ret, "the socket must be QEMU's own, not a proxy's");
	if (ret == 0)
		state->fdset = json_integer_value(json_object_get(added, "fdset-id"));
	return ret;
}

void qemu_state_release(struct qemu_state *state)
{
	if (!state->qmp)
		return;
	if (state->fdset >= 0)
		qmp_call(state->qmp, "remove-fd", json_pack("{s:I}", "fdset-id", state->fdset),
			 NULL, NULL);
	closep(&state->fd);
	free(state->firmware);
}

int qemu_state_save(struct qemu_state *state, const struct ram_block *firmware,
		    struct layerfs_error *err)
{
	const struct source_run pages = { .count = firmware->length / PAGE_BYTES };
	char path[48];
	int ret;

	/* With "live", QEMU would give up its disks for a destination to take. */
	snprintf(path, sizeof(path), "/dev/fdset/%" JSON_INTEGER_FORMAT, state->fdset);
	ret = qmp_call(state->qmp, "xen-save-devices-state",
		       json_pack("{s:s, s:b}", "filename", path, "live", false), NULL, err);
	if (ret < 0 || pages.count == 0)
		return ret;
	state->firmware_len = pages.count * PAGE_BYTES;
	state->firmware = malloc(state->firmware_len);
	if (!state->firmware)
		return error_no_memory(err);
	return process_read(state->qmp->monitor->pid, firmware->address, &pages, 1, state->firmware,
			    err);
}

static void put_number(FILE *out, size_t width, uint64_t value)
{
	value = htobe64(value);
	fwrite((char *)&value + sizeof(value) - width, 1, width, out);
}

static void put_name(FILE *out, const char *name)
{
	put_number(out, 1, strlen(name));
	fputs(name, out);
}

static void put_firmware(FILE *out, const struct qemu_state *state, bool with_footer)
{
	const uint32_t section = UINT16_MAX, instance = 0;

	put_number(out, 1, SECTION_START);
	put_number(out, 4, section);
	put_name(out, "ram");
	put_number(out, 4, instance);
	put_number(out, 4, RAM_VERSION);
	for (size_t offset = 0; offset < state->firmware_len; offset += PAGE_BYTES) {
		put_number(out, 8, offset | RAM_PAGE);
		put_name(out, FIRMWARE_BLOCK);
		fwrite(state->firmware + offset, 1, PAGE_BYTES, out);
	}
	put_number(out, 8, RAM_END);
	if (with_footer) {
		put_number(out, 1, SECTION_FOOTER);
		put_number(out, 4, section);
	}
}

int qemu_state_encode(const struct qemu_state *state, char **stream, size_t *len,
		      struct layerfs_error *err)
{
	CLEANUP(freep) char *devices = NULL;
	size_t devices_len;
	bool failed;
	FILE *out;
	int ret = read_to_end(state->fd, STREAM_LIMIT, &devices, &devices_len);

	if (ret < 0)
		return error_cause(err, ret, "cannot read the devices' state");
	if (devices_len < STREAM_HEADER_BYTES + STREAM_TAIL_BYTES ||
	    memcmp(devices, STREAM_HEADER, STREAM_HEADER_BYTES) != 0)
		return error_set(err, -EPROTO, "%s: QEMU saved its devices in an unknown format",
				 state->qmp->monitor->path);

	out = open_memstream(stream, len);
	if (!out)
		return error_no_memory(err);
	/* The firmware goes first, where its pages are equal from one snapshot to the next. */
	fwrite(devices, 1, STREAM_HEADER_BYTES, out);
	if (state->firmware)
		put_firmware(out, state,
			     devices[devices_len - STREAM_TAIL_BYTES] == SECTION_FOOTER);
	fwrite(devices + STREAM_HEADER_BYTES, 1, devices_len - STREAM_HEADER_BYTES, out);
	failed = ferror(out);
	return fclose(out) != 0 || failed ? error_no_memory(err) : 0;
}
