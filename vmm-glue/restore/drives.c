#include "vmm-glue/restore/drives.h"

#include "support/text.h"

#define SCSI_UNITS 7

/* The fields that are about the device, and not about its image. */
static const char *const device_fields[] = {
	"if",		"bus",	   "unit",     "index",	    "media",	 "id",	  "node-name",
	"cache",	"cache.*", "aio",      "discard",   "[rw]error", "bps*",  "detect-zeroes",
	"throttling.*", "iops*",   "readonly", "read-only", "stats-*",	 "group", NULL,
};

struct slot {
	const char *interface;
	unsigned long bus, unit;
};

typedef ARRAY(struct slot) slot_list;

static void expand_short_form(struct command_line *line, struct qemu_option *option)
{
	static const struct {
		const char *name, *interface, *index;
	} forms[] = {
		{ "hda", NULL, "0" },	     { "hdb", NULL, "1" },   { "hdc", NULL, "2" },
		{ "hdd", NULL, "3" },	     { "cdrom", NULL, "2" }, { "fda", "floppy", "0" },
		{ "fdb", "floppy", "1" },    { "sd", "sd", NULL },   { "pflash", "pflash", NULL },
		{ "mtdblock", "mtd", NULL },
	};

	for (size_t i = 0; i < ARRAY_SIZE(forms); i++) {
		if (strcmp(option->name, forms[i].name) != 0)
			continue;
		option_set(line, option, "file", option_field(option, WHOLE_VALUE));
		json_object_del(option->fields, WHOLE_VALUE);
		if (forms[i].interface)
			option_set(line, option, "if", forms[i].interface);
		if (forms[i].index)
			option_set(line, option, "index", forms[i].index);
		if (strcmp(option->name, "cdrom") == 0)
			option_set(line, option, "media", "cdrom");
		option->name = "drive";
	}
}

static bool is_taken(const slot_list *taken, const struct slot *slot)
{
	for (size_t i = 0; i < taken->count; i++)
		if (strcmp(taken->items[i].interface, slot->interface) == 0 &&
		    taken->items[i].bus == slot->bus && taken->items[i].unit == slot->unit)
			return true;
	return false;
}

static bool is_cdrom(const struct qemu_option *drive)
{
	return strcmp(option_field(drive, "media"), "cdrom") == 0;
}

/* Gives a drive without an ID the one that QEMU would. */
static void name_drive(struct command_line *line, struct qemu_option *drive, const char *machine,
		       slot_list *taken)
{
	const char *index = option_field(drive, "index"), *unit = option_field(drive, "unit");
	struct slot slot = { option_field(drive, "if"),
			     strtoul(option_field(drive, "bus"), NULL, 0),
			     strtoul(*index ? index : unit, NULL, 0) };
	unsigned long units = 0; /* of a bus */
	char id[64];

	if (!*slot.interface)
		slot.interface = string_starts(machine, "microvm") ? "none" : "ide";
	if (strcmp(slot.interface, "ide") == 0)
		units = strstr(machine, "q35") ? 1 : 2;
	else if (strcmp(slot.interface, "scsi") == 0)
		units = SCSI_UNITS;
	for (;; slot.unit++) {
		slot.bus += units ? slot.unit / units : 0;
		slot.unit = units ? slot.unit % units : slot.unit;
		if (*index || *unit || !is_taken(taken, &slot))
			break;
	}
	line->lacks_memory |= array_push(taken, slot) < 0;
	if (units)
		snprintf(id, sizeof(id), "%s%lu-%s%lu", slot.interface, slot.bus,
			 is_cdrom(drive) ? "cd" : "hd", slot.unit);
	else
		snprintf(id, sizeof(id), "%s%lu", slot.interface, slot.unit);
	if (!*option_field(drive, "id"))
		option_set(line, drive, "id", id);
}

/* So that the user's files need not be there at all. */
static void drop_children(struct command_line *line, const struct qemu_option *node)
{
	static const char *const links[] = { "file", "backing" };

	for (size_t i = 0; i < ARRAY_SIZE(links); i++) {
		struct qemu_option *child = command_line_find(line, "blockdev", "node-name",
							      option_field(node, links[i]));
		size_t parents = 0;

		FOR_EACH_OPTION (other, line, "blockdev")
			parents += strcmp(option_field(other, links[i]),
					  option_field(node, links[i])) == 0;
		if (child && child != node && parents <= !node->is_dropped) {
			child->is_dropped = true;
			drop_children(line, child);
		}
	}
}

static int replace_drive(struct command_line *line, const char *clone, const char *id,
			 struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("%s/" LAYERFS_DISKS_DIRECTORY "/%s", clone, id);
	struct qemu_option *drive = command_line_find(line, "drive", "id", id);
	struct qemu_option *node = drive ?: command_line_find(line, "blockdev", "node-name", id);

	if (!node)
		return error_set(
			err, -EINVAL,
			"the snapshot has the disk '%s', and no -drive or -blockdev here has "
			"that ID",
			id);
	if (!drive)
		drop_children(line, node);
	option_keep_only(node, device_fields);
	if (drive) {
		option_set(line, drive, "snapshot", "off");
		/* Else it is opened for writing only after -runas has taken the right to. */
		option_set(line, drive, "auto-read-only", "off");
	} else {
		json_object_del(node->fields, "aio");
		option_set(line, node, "file.driver", "file");
	}
	option_set(line, node, "driver", "raw");
	option_set(line, node, drive ? "file" : "file.filename", path);
	return 0;
}

static bool would_be_written(const struct command_line *line, const struct qemu_option *drive)
{
	if (*option_field(drive, "snapshot") ? option_is_on(drive, "snapshot")
					     : command_line_next(line, NULL, "snapshot") != NULL)
		return false;
	return (*option_field(drive, "file") || *option_field(drive, "file.filename")) &&
	       !is_cdrom(drive) && !option_is_on(drive, "readonly") &&
	       !option_is_on(drive, "read-only");
}

static void protect_drive(struct command_line *line, struct qemu_option *drive,
			  const struct origin *origin)
{
	const char *id = option_field(drive, "id");

	if (origin_has_disk(origin, id) || !would_be_written(line, drive))
		return;
	option_set(line, drive, "snapshot", "on");
	store_warn(
		snapshot_store(origin->snapshot),
		"the snapshot has no disk '%s', so the guest reads your file, and its writes end "
		"with the VM unless it is captured",
		id);
}

int drives_replace(struct command_line *line, const struct origin *origin, const char *machine,
		   struct layerfs_error *err)
{
	CLEANUP(array_freep) slot_list taken = { 0 };
	int ret = 0;

	FOR_EACH_OPTION (option, line, NULL)
		expand_short_form(line, option);
	FOR_EACH_OPTION (drive, line, "drive")
		name_drive(line, drive, machine, &taken);
	for (size_t i = 0; ret == 0 && origin_disk(origin, i); i++)
		ret = replace_drive(line, origin->clone_folder, origin_disk(origin, i), err);
	if (ret == 0)
		FOR_EACH_OPTION (drive, line, "drive")
			protect_drive(line, drive, origin);
	return ret;
}
