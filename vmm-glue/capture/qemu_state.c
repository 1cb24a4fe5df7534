/*
 * xen-save-devices-state needs no Xen, and is the one command that saves the devices without any
 * RAM. That leaves out the firmware too, which QEMU does not load when it awaits a migration:
 * microvm's guests can write to it, and q35's cannot reboot without it. So it is put into the
 * stream, with the video RAM, as the pages of a migration would be.
 */
#include "vmm-glue/capture/qemu_state.h"

#include <endian.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "support/bytes.h"
#include "support/io.h"
#include "support/proc.h"
#include "vmm-glue/capture/qemu_record.h"
#include "vmm-glue/process/pages.h"

#define SECTION_FOOTER 0x7e
/* A footer, with its section's number, and the byte that ends the stream. */
#define STREAM_TAIL_BYTES 6

#define RAM_VERSION 4
#define RAM_ZERO 0x02
#define RAM_PAGE 0x08
#define RAM_END 0x10
#define RAM_SAME_BLOCK 0x20

static int make_room(struct qemu_state *state, struct layerfs_error *err)
{
	const block_list *blocks = &state->machine.small;
	size_t len = 0;

	for (size_t i = 0; i < blocks->count; i++)
		len += blocks->items[i].length;
	state->pages = malloc(len + 1);
	if (!state->pages)
		return error_no_memory(err);
	explicit_bzero(state->pages, len); /* which takes the faults out of the pause */
	return 0;
}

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
	ret = qemu_machine_check(qmp, &state->machine, err)
		      ?: qemu_record_make(qmp, &state->machine, &state->record, err);
	if (ret == 0)
		ret = make_room(state, err);
	if (ret < 0)
		return ret;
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
	free(state->pages);
	json_decref(state->record);
	qemu_machine_free(&state->machine);
}

int qemu_state_save(struct qemu_state *state, struct layerfs_error *err)
{
	const block_list *blocks = &state->machine.small;
	uint8_t *pages = state->pages;
	char path[48];
	int ret;

	/* With "live", QEMU would give up its disks for a destination to take. */
	snprintf(path, sizeof(path), "/dev/fdset/%" JSON_INTEGER_FORMAT, state->fdset);
	ret = qmp_call(state->qmp, "xen-save-devices-state",
		       json_pack("{s:s, s:b}", "filename", path, "live", false), NULL, err);
	for (size_t i = 0; ret == 0 && i < blocks->count; pages += blocks->items[i++].length) {
		const struct source_run all = { .count = blocks->items[i].length / PAGE_BYTES };

		ret = process_read(state->qmp->monitor->pid, blocks->items[i].address, &all, 1,
				   pages, err);
	}
	return ret;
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

static void put_block(FILE *out, const struct ram_block *block, const uint8_t *pages)
{
	for (size_t offset = 0; offset < block->length; offset += PAGE_BYTES) {
		const bool is_zero = bytes_are_zero(pages + offset, PAGE_BYTES);

		put_number(out, 8,
			   offset | (is_zero ? RAM_ZERO : RAM_PAGE) |
				   (offset ? RAM_SAME_BLOCK : 0));
		if (offset == 0)
			put_name(out, block->name);
		fwrite(pages + offset, 1, is_zero ? 1 : PAGE_BYTES, out);
	}
}

static void put_blocks(FILE *out, const struct qemu_state *state, bool with_footer)
{
	const block_list *blocks = &state->machine.small;
	const uint32_t section = OWN_SECTION, instance = 0;
	const uint8_t *pages = state->pages;

	put_number(out, 1, SECTION_START);
	put_number(out, 4, section);
	put_name(out, "ram");
	put_number(out, 4, instance);
	put_number(out, 4, RAM_VERSION);
	for (size_t i = 0; i < blocks->count; pages += blocks->items[i++].length)
		put_block(out, &blocks->items[i], pages);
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
	/* The blocks go first, where their pages are equal from one snapshot to the next. */
	fwrite(devices, 1, STREAM_HEADER_BYTES, out);
	if (state->machine.small.count > 0)
		put_blocks(out, state, devices[devices_len - STREAM_TAIL_BYTES] == SECTION_FOOTER);
	fwrite(devices + STREAM_HEADER_BYTES, 1, devices_len - STREAM_HEADER_BYTES, out);
	put_number(out, 1, QEMU_RECORD_SECTION);
	put_number(out, 4, json_dumpb(state->record, NULL, 0, JSON_COMPACT));
	failed = json_dumpf(state->record, out, JSON_COMPACT) < 0 || ferror(out);
	return fclose(out) != 0 || failed ? error_no_memory(err) : 0;
}
