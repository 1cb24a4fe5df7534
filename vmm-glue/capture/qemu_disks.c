#include "vmm-glue/capture/qemu_disks.h"

#include "support/text.h"

#define OPTIONS_PREFIX "json:"

static bool is_one_of(const char *driver, const char *a, const char *b)
{
	return strcmp(driver, a) == 0 || strcmp(driver, b) == 0;
}

/* Where a name alone would not open the same image again, QEMU gives its options in its place. */
static int add_image(struct vmm_disk *disk, const json_t *image)
{
	const json_t *qcow2 = json_object_get(json_object_get(image, "format-specific"), "data");
	const char *format = qmp_text(image, "format"), *name = qmp_text(image, "filename");
	json_auto_t *options = NULL;

	if (string_starts(name, OPTIONS_PREFIX)) {
		const json_t *file;

		options = json_loads(name + strlen(OPTIONS_PREFIX), 0, NULL);
		file = json_object_get(options, "file") ?: options;
		name = qmp_text(file, "filename");
		if (!is_one_of(qmp_text(file, "driver"), "file", "host_device") ||
		    json_object_get(options, "offset") || json_object_get(options, "size"))
			disk->obstacle = "it is not a whole local file";
	}
	if (!is_one_of(format, "raw", "qcow2") && !is_one_of(format, "file", "host_device"))
		disk->obstacle = "it is neither raw nor qcow2";
	if (json_is_true(json_object_get(image, "encrypted")))
		disk->obstacle = "it is encrypted";
	if (json_object_get(qcow2, "data-file"))
		disk->obstacle = "it has an external data file";
	return disk_add_image(disk, name, strcmp(format, "qcow2") == 0);
}

/* Each device that names a node has an entry of its own, after those of the -drive options. */
static bool is_repeated(const json_t *drives, size_t position, const char *node)
{
	for (size_t i = 0; i < position; i++)
		if (strcmp(qmp_text(json_object_get(json_array_get(drives, i), "inserted"),
				    "node-name"),
			   node) == 0)
			return true;
	return false;
}

int qemu_list_disks(struct qmp *qmp, disk_list *disks, struct layerfs_error *err)
{
	json_auto_t *drives = NULL;
	int ret = qmp_call(qmp, "query-block", NULL, &drives, err);

	for (size_t i = 0; i < json_array_size(drives); i++) {
		const json_t *drive = json_array_get(drives, i);
		const json_t *medium = json_object_get(drive, "inserted");
		const json_t *image = json_object_get(medium, "image");
		const char *id = qmp_text(drive, "device");
		const char *node = qmp_text(medium, "node-name");
		struct vmm_disk *disk;

		if (!image || json_is_true(json_object_get(medium, "ro")) ||
		    (!*id && is_repeated(drives, i, node)))
			continue;
		disk = disk_list_add(disks, *id ? id : node);
		for (; image; image = json_object_get(image, "backing-image"))
			if (!disk || add_image(disk, image) < 0)
				return error_no_memory(err);
	}
	return ret;
}
