#include "vmm-glue/capture/qemu_machine.h"

#include <fnmatch.h>
#include <inttypes.h>

#define FIRMWARE_END (4 * GIB)
#define OPTION_ROM_BLOCK "pc.rom"

/* Blocks that QEMU fills by itself at each start, and that no guest writes but through a disk. */
static bool is_rom(const char *block)
{
	static const char *const patterns[] = { "*.rom", "/rom@*", "system.flash?", "isa-bios" };

	for (size_t i = 0; i < ARRAY_SIZE(patterns); i++)
		if (fnmatch(patterns[i], block, 0) == 0)
			return true;
	return false;
}

static bool is_backend(const char *block, const char *backend)
{
	static const char long_form[] = "/objects/";

	if (strncmp(block, long_form, strlen(long_form)) == 0)
		block += strlen(long_form);
	return strcmp(block, backend) == 0;
}

static int refuse_layout(const struct qmp *qmp, struct layerfs_error *err)
{
	return error_set(err, -ENOTSUP,
			 "%s: the guest's RAM and firmware are not where an x86 machine has them; "
			 "stop the guest and use capture --pid",
			 qmp->monitor->path);
}

/* The answer reads "Host virtual address for 0x0 (NAME) is 0x7f0000000000". */
static int locate(struct qmp *qmp, uint64_t guest_address, char name[BLOCK_NAME_BYTES],
		  uint64_t *address, struct layerfs_error *err)
{
	CLEANUP(freep) char *answer = NULL;
	char command[32], number[32];
	int ret;

	snprintf(command, sizeof(command), "gpa2hva 0x%" PRIx64, guest_address);
	ret = qmp_ask_human(qmp, command, &answer, err);
	if (ret < 0)
		return ret;
	if (sscanf(answer, "%*[^(](%255[^)]) is %31s", name, number) != 2)
		return refuse_layout(qmp, err);
	*address = strtoull(number, NULL, 16);
	return 0;
}

static int locate_firmware(struct qmp *qmp, struct ram_block *firmware, struct layerfs_error *err)
{
	char name[BLOCK_NAME_BYTES];
	int ret = locate(qmp, FIRMWARE_END - firmware->length, name, &firmware->address, err);

	return ret == 0 && strcmp(name, FIRMWARE_BLOCK) != 0 ? refuse_layout(qmp, err) : ret;
}

static const char *way_to_avoid(const char *block)
{
	if (strstr(block, "vram"))
		return "with -vga none and no display device";
	if (strcmp(block, OPTION_ROM_BLOCK) == 0)
		return "as a q35, pc or microvm machine";
	return "with all RAM in one backend, and no device that has its own";
}

static int refuse_block(const struct qmp *qmp, const char *block, struct layerfs_error *err)
{
	return error_set(err, -ENOTSUP,
			 "%s: the guest can write to the RAM block '%s', which a capture cannot "
			 "save; start QEMU %s",
			 qmp->monitor->path, block, way_to_avoid(block));
}

/* A line reads "NAME 4 KiB OFFSET USED ...". A backend that no device uses has no name. */
static bool parse_block(const char *line, char name[BLOCK_NAME_BYTES], uint64_t *length)
{
	char used[32];

	if (sscanf(line, " %*[0-9] %*[KMG]iB %*s %31s", used) == 1)
		name[0] = '\0';
	else if (sscanf(line, "%255s %*[0-9] %*[KMG]iB %*s %31s", name, used) != 2)
		return false;
	*length = strtoull(used, NULL, 16);
	return true;
}

int qemu_machine_inspect(struct qmp *qmp, struct qemu_machine *machine, struct layerfs_error *err)
{
	CLEANUP(freep) char *table = NULL;
	char backend[BLOCK_NAME_BYTES], *rest;
	int ret;

	*machine = (struct qemu_machine){ 0 };
	ret = locate(qmp, 0, backend, &machine->memory.address, err);
	if (ret == 0)
		ret = qmp_ask_human(qmp, "info ramblock", &table, err);
	rest = table;
	strsep(&rest, "\n");
	while (ret == 0 && rest && *rest) {
		char name[BLOCK_NAME_BYTES];
		uint64_t length;

		if (!parse_block(strsep(&rest, "\n"), name, &length))
			return error_set(err, -EPROTO, "%s: cannot read QEMU's list of RAM blocks",
					 qmp->monitor->path);
		if (is_backend(name, backend))
			machine->memory.length = length;
		else if (strcmp(name, FIRMWARE_BLOCK) == 0)
			machine->firmware.length = length;
		else if (*name && !is_rom(name) && !*machine->other_block)
			memcpy(machine->other_block, name, sizeof(name));
	}
	return ret == 0 && machine->memory.length == 0 ? refuse_layout(qmp, err) : ret;
}

/* Without a PCI bridge to shadow the option ROMs in main memory, their own block is writable. */
static int inspect_option_roms(struct qmp *qmp, struct layerfs_error *err)
{
	CLEANUP(freep) char *map = NULL;
	int ret = qmp_ask_human(qmp, "info mtree -f", &map, err);

	if (ret == 0 && strstr(map, " ram): " OPTION_ROM_BLOCK))
		return refuse_block(qmp, OPTION_ROM_BLOCK, err);
	return ret;
}

/* Unlike migrate, the command that saves the devices passes over what cannot be saved. */
int qemu_check_blockers(struct qmp *qmp, struct layerfs_error *err)
{
	json_auto_t *migration = NULL;
	int ret = qmp_call(qmp, "query-migrate", NULL, &migration, err);
	const json_t *reasons = json_object_get(migration, "blocked-reasons");
	char list[sizeof(err->message)] = "";

	for (size_t i = 0; i < json_array_size(reasons); i++)
		snprintf(list + strlen(list), sizeof(list) - strlen(list), "%s%s", i ? "; " : "",
			 json_string_value(json_array_get(reasons, i)) ?: "?");
	if (*list)
		return error_set(err, -ENOTSUP, "%s: QEMU cannot save this guest: %s",
				 qmp->monitor->path, list);
	return ret;
}

int qemu_machine_check(struct qmp *qmp, struct qemu_machine *machine, struct layerfs_error *err)
{
	int ret = qemu_machine_inspect(qmp, machine, err);

	if (ret == 0 && *machine->other_block)
		return refuse_block(qmp, machine->other_block, err);
	if (ret == 0 && machine->firmware.length)
		ret = locate_firmware(qmp, &machine->firmware, err);
	return ret ?: inspect_option_roms(qmp, err) ?: qemu_check_blockers(qmp, err);
}
