/*
 * QEMU is given anonymous RAM, over which the preloaded library maps the snapshot. With a file
 * backend it would want to punch holes for a balloon, and 7.2 has no offset for a NUMA node.
 */
#include "vmm-glue/restore/machine.h"

#include <fnmatch.h>
#include <inttypes.h>

#define GENERATION_DEVICE "vmgenid"

const char *machine_type(const struct command_line *line)
{
	const char *type = command_line_field(line, "machine", "type");

	return *type ? type : "pc";
}

bool machine_announces_generation(const char *type)
{
	/* Before 2.9, the firmware could not tell QEMU where the ID is. */
	return (string_starts(type, "pc") && fnmatch("*-[12].[0-8]", type, 0) != 0) ||
	       strcmp(type, "q35") == 0;
}

static struct qemu_option *generation_device(const struct command_line *line)
{
	return command_line_find(line, "device", "driver", GENERATION_DEVICE);
}

static void add_generation_device(struct command_line *line)
{
	command_line_add(line, "device", json_pack("{s:s}", "driver", GENERATION_DEVICE));
}

void machine_adapt(struct command_line *line, const struct saved_state *state)
{
	if (*state->machine)
		command_line_add(line, "machine", json_pack("{s:s}", "type", state->machine));
	if (!state->is_migration)
		command_line_add(line, "machine", json_pack("{s:s}", "suppress-vmdesc", "on"));
	command_line_add(line, "global",
			 json_pack("{s:s}", "migration.send-configuration",
				   state->has_configuration ? "on" : "off"));
	if (generation_device(line))
		option_set(line, generation_device(line), "guid", "auto");
	else if (qemu_record_count_devices(state->record, GENERATION_DEVICE) > 0)
		add_generation_device(line);
}

static json_t *size_field(uint64_t bytes)
{
	return json_sprintf("%" PRIu64 "B", bytes);
}

/* It moves to the end, since the library goes by the order of the mappings. */
static int replace_backend(struct command_line *line, const char *id, uint64_t bytes,
			   struct layerfs_error *err)
{
	static const char *const kept[] = { "id",     "merge",	     "dump", "reserve",
					    "policy", "host-nodes*", "x-*",  NULL };
	struct qemu_option *backend = command_line_find(line, "object", "id", id);
	json_t *fields;

	if (!backend)
		return error_set(
			err, -EINVAL,
			"the snapshot has RAM in the backend '%s', and no -object here has that ID",
			id);
	option_keep_only(backend, kept);
	option_set(line, backend, "qom-type", "memory-backend-ram");
	line->lacks_memory |= json_object_set_new(backend->fields, "size", size_field(bytes)) < 0;
	backend->is_dropped = true;
	fields = json_incref(backend->fields);
	command_line_add(line, "object", fields);
	return 0;
}

/* Behind those of the RAM, which one of the same size would be taken for. */
static void move_other_backends(struct command_line *line, size_t given)
{
	for (size_t i = 0; i < given; i++) {
		struct qemu_option option = line->options.items[i];

		if (option.is_dropped ||
		    !string_starts(option_field(&option, "qom-type"), "memory-backend-"))
			continue;
		line->options.items[i].is_dropped = true;
		if (array_push(&line->options, option) < 0)
			line->lacks_memory = true;
		else
			json_incref(option.fields);
	}
}

/* The IDs are the snapshot's if it has several. One alone goes by whatever name it has here. */
static int list_backends(const struct command_line *line, const struct origin *origin,
			 const struct saved_state *state, json_t **backends,
			 struct layerfs_error *err)
{
	json_t *saved = json_object_get(state->record, "ram");
	const char *id = command_line_field(line, "machine", "memory-backend");
	size_t nodes = 0;

	FOR_EACH_OPTION (node, line, "numa") {
		nodes += *option_field(node, "memdev") != '\0';
		id = *option_field(node, "memdev") ? option_field(node, "memdev") : id;
	}
	if (MAX(nodes, 1) != MAX(json_array_size(saved), 1))
		return error_set(err, -EINVAL,
				 "the snapshot's RAM is in %zu parts, and these arguments give "
				 "%zu; see -numa",
				 MAX(json_array_size(saved), 1), MAX(nodes, 1));
	*backends = nodes > 1 ? json_incref(saved)
			      : json_pack("[{s:s, s:I}]", "id", id, "size",
					  (json_int_t)origin->memory_bytes);
	return *backends ? 0 : error_no_memory(err);
}

int machine_supply_ram(struct command_line *line, const struct origin *origin,
		       const struct saved_state *state, char **ram, struct layerfs_error *err)
{
	const size_t given = line->options.count;
	CLEANUP(freep) char *sizes = strdup("");
	json_auto_t *backends = NULL;
	int ret = list_backends(line, origin, state, &backends, err);

	for (size_t i = 0; ret == 0 && sizes && i < json_array_size(backends); i++) {
		const json_t *backend = json_array_get(backends, i);
		const uint64_t bytes =
			(uint64_t)json_integer_value(json_object_get(backend, "size"));
		CLEANUP(freep) char *before = TAKE_PTR(sizes);

		sizes = string_format("%s%" PRIu64 ",", before, bytes);
		if (*qmp_text(backend, "id"))
			ret = replace_backend(line, qmp_text(backend, "id"), bytes, err);
	}
	if (ret < 0)
		return ret; /* NOLINT(clang-analyzer-unix.Malloc) */
	move_other_backends(line, given);
	command_line_drop(line, "mem-path");
	command_line_drop(line, "mem-prealloc");
	command_line_add(line, "m", json_pack("{s:o}", "size", size_field(origin->memory_bytes)));
	*ram = sizes ? string_format("%s%s/" LAYERFS_MEMORY_FILE, sizes, origin->folder) : NULL;
	return *ram ? 0 : error_no_memory(err);
}

static bool boots_without_generation(const struct command_line *line)
{
	const struct qemu_option *program = command_line_next(line, NULL, "");
	const char *name = program ? basename(program->words[program->word_count - 1]) : "";

	if (strcmp(name, "qemu-system-x86_64") != 0 && strcmp(name, "qemu-system-i386") != 0 &&
	    strcmp(name, "qemu-kvm") != 0 && strcmp(name, "kvm") != 0)
		return false;
	return machine_announces_generation(machine_type(line)) && !generation_device(line) &&
	       !command_line_next(line, NULL, "incoming") &&
	       !command_line_next(line, NULL, "loadvm") &&
	       !command_line_next(line, NULL, "readconfig") &&
	       !command_line_next(line, NULL, "no-acpi") &&
	       strcmp(command_line_field(line, "machine", "acpi"), "off") != 0;
}

int layerfs_qemu_boot_arguments(char *const *argv, char ***arguments, struct layerfs_error *err)
{
	CLEANUP(command_line_free) struct command_line line = { 0 };

	command_line_parse(&line, argv);
	if (boots_without_generation(&line))
		add_generation_device(&line);
	return command_line_words(&line, arguments) < 0 ? error_no_memory(err) : 0;
}
