/*
 * Any bytes as all that QEMU says during a capture. Input that does not begin as JSON is instead
 * the results of the commands, with a form feed between them, and is put into sound replies.
 */
#include <sys/socket.h>

#include "support/io.h"
#include "tests/fuzz/fuzz.h"
#include "vmm-glue/capture/qemu_record.h"
#include "vmm-glue/capture/qemu_state.h"
#include "vmm-glue/capture/vmm.h"

#define MAX_REPLIES 32
/* All of it waits in the socket, so it must fit there. */
#define MAX_INPUT_BYTES (8 * KIB)

static void make_seeds(void)
{
	fuzz_seed_text(
		" AS \"memory\", root: system\r\n"
		" 00000000000c0000-00000000000dffff (prio 1, rom): pc.rom\r\n"
		" 0000000000100000-0000000007ffffff (prio 0, ram): m @0000000000100000\r\n\f"
		"Block Name PSize Offset Used Total\r\n"
		" m 4 KiB 0x0 0x8000000 0x8000000\r\n"
		" pc.bios 4 KiB 0x8000000 0x40000 0x40000\r\n"
		" /rom@etc/acpi/tables 4 KiB 0x8100000 0x20000 0x200000\r\n"
		"  2 MiB 0x9000000 0x200000 0x200000\r\n\f"
		"[{\"id\":\"m\"}]\f"
		"Host virtual address for 0x100000 (m) is 0x7f0000100000\r\n\f"
		"Host virtual address for 0xfffc0000 (pc.bios) is 0x7f1000000000\r\n\f"
		"{\"base-memory\":134217728}\f{}\f"
		"[{\"inserted\":{\"image\":{\"format\":\"raw\",\"filename\":\"json:{}\"}}}]\f"
		"pc-machine\f[{\"qom-path\":\"/cpu\"}]\fmax\f[{\"features\":1}]\f"
		"[{\"type\":\"child<e1000>\"}]\f[]");
	fuzz_seed_text("{\"event\":\"RESUME\"}\r\n"
		       "{\"id\":1,\"return\":\"AS \\\"memory\\\"\\n 0-fff (prio 0, ram): m\"}\r\n"
		       "{\"id\":2,\n\"return\":\"Name\\nm 4 KiB 0x0 0x1000\\n\"}\r\n"
		       "{\"id\":3,\"return\":[{\"id\":\"m\"}]}\r\n"
		       "{\"id\":4,\"return\":\"for 0x0 (m) is 0x1000\"}\r\n"
		       "{\"id\":5,\"return\":{\"base-memory\":4096}}\r\n"
		       "{\"id\":6,\"return\":{\"blocked-reasons\":[]}}\r\n"
		       "{\"id\":7,\"error\":{\"desc\":\"no such command\"}}\r\n");
	fuzz_seed("QEVM\0\0\0\3\4devices\x7e\0\0\0\1\0", 22);
}

static void send_as_replies(int fd, const uint8_t *data, size_t len)
{
	CLEANUP(freep) char *texts = fuzz_string(data, len);
	char *rest = texts;

	for (int id = 1; rest && id <= MAX_REPLIES; id++) {
		const char *text = strsep(&rest, "\f");
		json_auto_t *reply = json_pack("{s:i, s:o?}", "id", id, "return",
					       json_loads(text, 0, NULL) ?: json_string(text));
		CLEANUP(freep) char *line = json_dumps(reply, 0);

		require(!line || dprintf(fd, "%s\r\n", line) > 0);
	}
}

static bool converse(struct layerfs_vmm *vmm, struct qmp *qmp)
{
	CLEANUP(disk_list_free) disk_list disks = { 0 };
	CLEANUP(qemu_machine_free) struct qemu_machine machine = { 0 };
	json_auto_t *record = NULL;
	struct layerfs_error err;

	if (fuzz_refused(qemu_machine_check(qmp, &machine, &err), &err))
		return false;
	require(machine.memory.count > 0);
	if (!fuzz_refused(qemu_driver.list_disks(vmm, &disks, &err), &err) &&
	    !fuzz_refused(qemu_record_make(qmp, &machine, &record, &err), &err))
		require(qemu_record_check(record, record, &err) == 0);
	return true;
}

static bool is_device_state(struct qmp *qmp, const uint8_t *data, size_t len)
{
	CLEANUP(closep) int fd = fuzz_file(data, len);
	json_auto_t *record = json_pack("{s:s}", "machine", "pc");
	json_auto_t *found = qemu_record_find((const char *)data, len);
	const struct qemu_state state = { qmp, fd, .fdset = -1, .record = record };
	CLEANUP(freep) char *stream = NULL;
	struct layerfs_error err;
	size_t stream_len;

	if (fuzz_refused(qemu_state_encode(&state, &stream, &stream_len, &err), &err))
		return false;
	json_decref(found);
	found = qemu_record_find(stream, stream_len);
	require(stream_len > len && memcmp(stream, data, len) == 0 && json_equal(found, record));
	return true;
}

static bool run(const uint8_t *data, size_t len)
{
	CLEANUP(layerfs_vmm_closep) struct layerfs_vmm *vmm = calloc(1, sizeof(*vmm));
	struct qmp *qmp = calloc(1, qemu_driver.own_size); /* which begins with that */
	CLEANUP(closep) int qemu = -1;
	int ends[2];

	require(vmm && qmp && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
	*vmm = (struct layerfs_vmm){ &qemu_driver, getpid(), .own = qmp,
				     .monitor = { .path = strdup("socket"), ends[0], getpid() } };
	qmp->monitor = &vmm->monitor;
	qemu = ends[1];
	len = MIN(len, MAX_INPUT_BYTES);
	if (len > 0 && data[0] == '{')
		require(write_all(qemu, data, len) == 0);
	else
		send_as_replies(qemu, data, len);
	require(shutdown(qemu, SHUT_WR) == 0);
	return converse(vmm, qmp) || is_device_state(qmp, data, len);
}

FUZZ_TARGET(qmp)
