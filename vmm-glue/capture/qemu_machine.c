#include "vmm-glue/capture/qemu_machine.h"

#include <fnmatch.h>
#include <inttypes.h>

#define FIRMWARE_BLOCK "pc.bios"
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

static int refuse_layout(const struct qmp *qmp, struct layerfs_error *err)
{
	return error_set(err, -ENOTSUP,
			 "%s: the guest's RAM and firmware are not where an x86 machine has them; "
			 "stop the guest and use capture --pid",
			 qmp->monitor->path);
}

/* The answer reads "Host virtual address for 0x0 (NAME) is 0x7f0000000000". */
static int locate(struct qmp *qmp, struct ram_block *block, const char *region, uint64_t offset,
		  struct layerfs_error *err)
{
	CLEANUP(freep) char *answer = NULL;
	char command[32], name[BLOCK_NAME_BYTES], number[32];
	int ret;

	snprintf(command, sizeof(command), "gpa2hva 0x%" PRIx64, block->guest_address);
	ret = qmp_ask_human(qmp, command, &answer, err);
	if (ret < 0)
		return ret;
	if (sscanf(answer, "%*[^(](%255[^)]) is %31s", name, number) != 2 ||
	    strcmp(name, region) != 0)
		return refuse_layout(qmp, err);
	block->address = strtoull(number, NULL, 16) - offset;
	return 0;
}

/* A device's block is "ADDRESS/REGION". */
static const char *region_of(const char *block)
{
	return *block != '/' && strchr(block, '/') ? strrchr(block, '/') + 1 : block;
}

/*
 * Leaves the address 0 if the guest does not see it. A line of @map reads
 * "START-END (prio 0, ram): REGION", and then " @OFFSET" unless that is 0.
 */
static int find_in_map(struct qmp *qmp, const char *map, struct ram_block *block,
		       struct layerfs_error *err)
{
	const char *region = region_of(block->name);

	for (const char *line = map; line && *line; line = strchr(line + 1, '\n')) {
		char start[32], name[BLOCK_NAME_BYTES], offset[32] = "0";

		if (sscanf(line, " %31[0-9a-f]-%*[0-9a-f] (prio %*[^)]): %255s @%31s", start, name,
			   offset) < 2 ||
		    strcmp(name, region) != 0)
			continue;
		block->guest_address = strtoull(start, NULL, 16);
		return locate(qmp, block, region, strtoull(offset, NULL, 16), err);
	}
	return 0;
}

/* The part of "info mtree -f" that is about the system's memory. The caller frees @map. */
static int read_map(struct qmp *qmp, char **map, struct layerfs_error *err)
{
	CLEANUP(freep) char *views = NULL;
	int ret = qmp_ask_human(qmp, "info mtree -f", &views, err);
	const char *start, *end;

	if (ret < 0)
		return ret;
	start = string_after(views, "AS \"memory\"");
	end = strstr(start, "FlatView");
	*map = strndup(start, end ? (size_t)(end - start) : strlen(start));
	return *map ? 0 : error_no_memory(err);
}

static const char *way_to_avoid(const char *block)
{
	if (strstr(block, "vram"))
		return "with one plain display, such as -vga std, or none";
	if (strcmp(block, OPTION_ROM_BLOCK) == 0)
		return "as a q35, pc or microvm machine";
	return "with all RAM in -m or NUMA nodes, and no device that has its own";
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

static bool is_backend(const json_t *backends, const char *block)
{
	for (size_t i = 0; i < json_array_size(backends); i++)
		if (strcmp(qmp_text(json_array_get(backends, i), "id"), backend_id(block)) == 0)
			return true;
	return false;
}

static void note_other(struct qemu_machine *machine, const struct ram_block *block)
{
	snprintf(machine->other_block, sizeof(machine->other_block), "%s", block->name);
}

static int add_block(struct qmp *qmp, struct qemu_machine *machine, struct ram_block block,
		     const char *map, const json_t *backends, struct layerfs_error *err)
{
	block_list *list = &machine->small;
	int ret = 0;

	if (strcmp(block.name, FIRMWARE_BLOCK) == 0) {
		block.guest_address = FIRMWARE_END - block.length;
		ret = locate(qmp, &block, FIRMWARE_BLOCK, 0, err);
	} else if (!machine->has_display && strcmp(region_of(block.name), "vga.vram") == 0) {
		machine->has_display = true; /* a second one would have a region of the same name */
		ret = find_in_map(qmp, map, &block, err);
	} else if (is_backend(backends, block.name)) {
		ret = find_in_map(qmp, map, &block, err);
		list = block.address ? &machine->memory : NULL;
	} else if (!*block.name || is_rom(block.name)) {
		return 0;
	} else {
		list = NULL;
	}
	if (!list)
		note_other(machine, &block);
	else if (ret == 0 && block.address && array_push(list, block) < 0)
		return error_no_memory(err);
	return ret;
}

static int by_guest_address(const void *a, const void *b)
{
	const struct ram_block *left = a, *right = b;

	return (left->guest_address > right->guest_address) -
	       (left->guest_address < right->guest_address);
}

/* The backends past the machine's own size are those of DIMMs and other devices. */
static int keep_main_memory(struct qmp *qmp, struct qemu_machine *machine,
			    struct layerfs_error *err)
{
	block_list *memory = &machine->memory;
	json_auto_t *sizes = NULL;
	int ret = qmp_call(qmp, "query-memory-size-summary", NULL, &sizes, err);
	uint64_t left = (uint64_t)json_integer_value(json_object_get(sizes, "base-memory"));
	size_t kept = 0;

	array_sort(memory->items, memory->count, sizeof(*memory->items), by_guest_address);
	for (; kept < memory->count && memory->items[kept].length <= left; kept++)
		left -= memory->items[kept].length;
	if (kept < memory->count)
		note_other(machine, &memory->items[kept]);
	memory->count = kept;
	return ret == 0 && (left > 0 || kept == 0) ? refuse_layout(qmp, err) : ret;
}

int qemu_machine_inspect(struct qmp *qmp, struct qemu_machine *machine, struct layerfs_error *err)
{
	CLEANUP(freep) char *table = NULL;
	CLEANUP(freep) char *map = NULL;
	json_auto_t *backends = NULL;
	int ret = read_map(qmp, &map, err) ?: qmp_ask_human(qmp, "info ramblock", &table, err);
	char *rest = table;

	if (ret == 0)
		ret = qmp_call(qmp, "query-memdev", NULL, &backends, err);
	strsep(&rest, "\n");
	while (ret == 0 && rest && *rest) {
		struct ram_block block = { 0 };

		if (!parse_block(strsep(&rest, "\n"), block.name, &block.length))
			return error_set(err, -EPROTO, "%s: cannot read QEMU's list of RAM blocks",
					 qmp->monitor->path);
		ret = add_block(qmp, machine, block, map, backends, err);
	}
	/* Without a PCI bridge to shadow the option ROMs in main memory, their block is writable.
	 */
	if (ret == 0 && strstr(map, " ram): " OPTION_ROM_BLOCK))
		strcpy(machine->other_block, OPTION_ROM_BLOCK);
	return ret ?: keep_main_memory(qmp, machine, err); /* NOLINT(clang-analyzer-unix.Malloc) */
}

void qemu_machine_free(struct qemu_machine *machine)
{
	free(machine->memory.items);
	free(machine->small.items);
	*machine = (struct qemu_machine){ 0 };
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
	return ret ?: qemu_check_blockers(qmp, err);
}
