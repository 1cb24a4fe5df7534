#include "vmm-glue/capture/qemu_record.h"

#include <endian.h>

#include "support/text.h"

static int get_property(struct qmp *qmp, const char *path, const char *name, json_t **value,
			struct layerfs_error *err)
{
	return qmp_call(qmp, "qom-get", json_pack("{s:s, s:s}", "path", path, "property", name),
			value, err);
}

/* Of a child, "child<TYPE>". */
static int add_devices(struct qmp *qmp, const char *path, json_t *types, struct layerfs_error *err)
{
	json_auto_t *children = NULL;
	int ret = qmp_call(qmp, "qom-list", json_pack("{s:s}", "path", path), &children, err);

	for (size_t i = 0; i < json_array_size(children); i++) {
		const char *type =
			string_after(qmp_text(json_array_get(children, i), "type"), "child<");

		if (*type && json_array_append_new(types, json_stringn(type, strlen(type) - 1)) < 0)
			return error_no_memory(err);
	}
	return ret;
}

static json_t *without_suffix(const json_t *type, const char *suffix)
{
	const char *name = json_string_value(type) ?: "", *end = strstr(name, suffix);

	return json_stringn(name, end ? (size_t)(end - name) : strlen(name));
}

static json_t *list_backends(const struct qemu_machine *machine)
{
	json_auto_t *list = json_array();

	for (size_t i = 0; i < machine->memory.count; i++) {
		const struct ram_block *block = &machine->memory.items[i];

		if (json_array_append_new(list,
					  json_pack("{s:s, s:I}", "id", backend_id(block->name),
						    "size", (json_int_t)block->length)) < 0)
			return NULL;
	}
	return TAKE_PTR(list);
}

/* {"LEAF.SUBLEAF.REGISTER": BITS}, as CPUID gives them. */
static json_t *name_features(const json_t *words)
{
	json_auto_t *features = json_object();

	for (size_t i = 0; i < json_array_size(words); i++) {
		const json_t *word = json_array_get(words, i);
		char name[64];

		snprintf(name, sizeof(name), "%llx.%llx.%s",
			 json_integer_value(json_object_get(word, "cpuid-input-eax")),
			 json_integer_value(json_object_get(word, "cpuid-input-ecx")),
			 qmp_text(word, "cpuid-register"));
		if (json_object_set(features, name, json_object_get(word, "features")) < 0)
			return NULL;
	}
	return TAKE_PTR(features);
}

int qemu_record_make(struct qmp *qmp, const struct qemu_machine *machine, json_t **record,
		     struct layerfs_error *err)
{
	json_auto_t *type = NULL, *cpus = NULL, *model = NULL, *words = NULL;
	json_auto_t *devices = json_array();
	int ret = get_property(qmp, "/machine", "type", &type, err)
			  ?: qmp_call(qmp, "query-cpus-fast", NULL, &cpus, err);
	const char *cpu = qmp_text(json_array_get(cpus, 0), "qom-path");

	if (ret == 0)
		ret = get_property(qmp, cpu, "type", &model, err)
			      ?: get_property(qmp, cpu, "feature-words", &words, err);
	if (ret == 0)
		ret = add_devices(qmp, "/machine/peripheral", devices, err)
			      ?: add_devices(qmp, "/machine/peripheral-anon", devices, err);
	if (ret < 0)
		return ret;
	*record = json_pack("{s:o, s:o, s:I, s:o, s:o, s:O}", "machine",
			    without_suffix(type, "-machine"), "cpu",
			    without_suffix(model, "-x86_64-cpu"), "cpus",
			    (json_int_t)json_array_size(cpus), "features", name_features(words),
			    "ram", list_backends(machine), "devices", devices);
	return *record ? 0 : error_no_memory(err);
}

json_t *qemu_record_find(const char *tail, size_t len)
{
	for (uint32_t size = strlen(QEMU_RECORD_START); size + 1 + sizeof(size) <= len; size++) {
		const char *text = tail + len - size, *header = text - sizeof(size) - 1;
		const uint32_t stored = htobe32(size);

		if (*header == QEMU_RECORD_SECTION &&
		    memcmp(header + 1, &stored, sizeof(stored)) == 0 &&
		    memcmp(text, QEMU_RECORD_START, strlen(QEMU_RECORD_START)) == 0)
			return json_loadb(text, size, 0, NULL);
	}
	return NULL;
}

size_t qemu_record_count_devices(const json_t *record, const char *type)
{
	const json_t *devices = json_object_get(record, "devices");
	size_t count = 0;

	for (size_t i = 0; i < json_array_size(devices); i++)
		count += strcmp(json_string_value(json_array_get(devices, i)) ?: "", type) == 0;
	return count;
}

static int check_cpus(const json_t *saved, const json_t *now, struct layerfs_error *err)
{
	const json_int_t had = json_integer_value(json_object_get(saved, "cpus"));
	const json_int_t has = json_integer_value(json_object_get(now, "cpus"));
	const char *word;
	json_t *bits;

	if (strcmp(qmp_text(saved, "cpu"), qmp_text(now, "cpu")) != 0)
		return error_set(err, -EINVAL,
				 "the snapshot's CPU is %s, and this one is %s; see -cpu",
				 qmp_text(saved, "cpu"), qmp_text(now, "cpu"));
	if (had != has)
		return error_set(
			err, -EINVAL,
			"the snapshot's number of CPUs is %lld, and this one's %lld; see -smp", had,
			has);
	json_object_foreach (json_object_get(saved, "features"), word, bits) {
		const json_t *present = json_object_get(json_object_get(now, "features"), word);
		const uint64_t lost =
			(uint64_t)json_integer_value(bits) & ~(uint64_t)json_integer_value(present);

		if (lost)
			return error_set(
				err, -EINVAL,
				"this CPU lacks features that the snapshot's had (CPUID %s, "
				"bits %#llx); see -cpu and -accel",
				word, (unsigned long long)lost);
	}
	return 0;
}

int qemu_record_check(const json_t *saved, const json_t *now, struct layerfs_error *err)
{
	const json_t *devices = json_object_get(saved, "devices");

	for (size_t i = 0; i < json_array_size(devices); i++) {
		const char *type = json_string_value(json_array_get(devices, i)) ?: "";

		if (qemu_record_count_devices(now, type) < qemu_record_count_devices(saved, type))
			return error_set(
				err, -EINVAL,
				"the snapshot's machine has a device %s that these arguments "
				"leave out",
				type);
	}
	return check_cpus(saved, now, err);
}
